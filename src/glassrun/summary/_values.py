"""Turns what callers log into NumPy, importing none of their frameworks."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun._util.errors import GlassrunError, warn

Array = NDArray[Any]
# An encoder checks shapes at the call and returns one of these, which alone reads the elements.
# It can therefore run later, once they have arrived from a GPU.
Encode = Callable[[], bytes]
_NUMPY_FLOATS = frozenset({np.float16, np.float32, np.float64})


class Call:
    """One call of the writer: its tag, and the copies from a GPU that are still under way."""

    def __init__(self, tag: str, warned: set[tuple[str, str]]) -> None:
        self.tag = tag
        self.transfers: list[Any] = []
        self.size = 0
        self._warned = warned

    def array(self, value: Any) -> Array:
        """`value` as an array of real numbers, whose elements may be read after `wait`."""
        array = self.any_array(value)
        if array.dtype.kind not in "biuf":
            found = f"{array.dtype} values" if hasattr(value, "dtype") else f"{value!r:.60}"
            raise self.error(f"expected real numbers, found {found}.")
        return array

    def any_array(self, value: Any) -> Array:
        if is_torch_tensor(value):
            array = self._from_torch(value)
        else:
            try:
                array = np.asarray(_readable(value))
            except (TypeError, ValueError) as error:
                raise self.error(f"expected a number or an array ({error}).") from error
            if array.dtype.name.startswith(("bfloat16", "float8")):
                array = array.astype(np.float32)
        self.size += array.nbytes
        return array

    def _from_torch(self, tensor: Any) -> Array:
        torch = sys.modules["torch"]
        if hasattr(tensor, "full_tensor"):
            raise self.error("this is one shard of a tensor. Call .full_tensor() on every rank.")
        if tensor.is_meta:
            raise self.error("a tensor on the meta device has no values.")
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:
            tensor = tensor.float()  # NumPy has no bfloat16, and float32 holds it exactly.
        if tensor.is_cpu or not hasattr(getattr(torch, tensor.device.type, None), "Stream"):
            return np.asarray(tensor.cpu().numpy())
        # The copy takes its place in the device's queue, ahead of any later change to the tensor.
        stream = torch.get_device_module(tensor.device).current_stream(tensor.device)
        host = tensor.to("cpu", non_blocking=True)
        self.transfers.append(stream.record_event())
        return np.asarray(host.numpy())

    def arrays(self, *values: Any) -> list[Array]:
        """Several arrays. Those on the host are copied, since one on a GPU delays them all."""
        arrays = []
        for value in values:
            started = len(self.transfers)
            array = self.array(value)
            arrays.append(array if len(self.transfers) > started else array.copy())
        return arrays

    def now(self, value: Any) -> Array:
        """An array whose elements are needed at once."""
        array = self.array(value)
        self.wait()
        return array

    def wait(self) -> None:
        while self.transfers:
            self.transfers.pop().synchronize()

    def scalar(self, value: Any) -> Callable[[], float]:
        if isinstance(value, int) and abs(value) < 1e308:
            return lambda: float(value)
        array = self.array(value)
        if array.size != 1:
            raise self.error(
                f"expected one number, found shape {array.shape}. "
                "Log its mean, or use add_histogram."
            )
        return lambda: float(array.item())

    def error(self, message: str) -> GlassrunError:
        return GlassrunError(f"Cannot log {self.tag!r}: {message}")

    def warn_once(self, topic: str, message: str) -> None:
        if (self.tag, topic) not in self._warned:
            self._warned.add((self.tag, topic))
            warn(f"{self.tag!r}: {message}")


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _readable(value: Any) -> Any:
    """NumPy cannot read TensorFlow's bfloat16 scalars, or torch's tensors in a list."""
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, list | tuple) and value and is_torch_tensor(value[0]):
        call = Call("a list of tensors", set())
        return [call.now(item) for item in value]
    return value


def quick_float(value: Any) -> float | None:
    """The commonest scalars, without the cost of making an array. None for anything else."""
    kind = type(value)
    if kind is float:
        return value  # type: ignore[no-any-return]
    if kind in _NUMPY_FLOATS or (kind is int and -(2**63) < value < 2**63):
        return float(value)
    on_host = kind is getattr(sys.modules.get("torch"), "Tensor", None) and value.is_cpu
    if on_host and value.numel() == 1 and isinstance(item := value.item(), int | float):
        return float(item)
    return None
