"""A pretend accelerator: the CPU's kernels and memory, held to the rules of CUDA and MPS.

Importing this adds the device "pretend" to PyTorch for good, so it needs a process of its own.
It refuses mixed devices, float64, more memory than `backend.limit`, and a tensor that another
stream is still copying. It has its own generator, and lists in `backend.waits` each place where
the host would wait for a GPU. Under autocast its LSTM is cuDNN's in one respect: it uses float16.

An exception within a backward pass aborts the process: PyTorch cannot unwind past a Python device.
"""

import contextlib
import functools
import sys
import threading
import weakref

import torch
from torch.utils import _pytree as trees
from torch.utils import backend_registration

NAME = "pretend"
_HOST = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# CUDA takes this much from pageable memory without waiting.
_STAGED_BYTES = 64 << 10
# The host needs their values, or the size of their results.
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
_READ_BACK |= {"unique_dim", "unique_consecutive", "repeat_interleave"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_WITHOUT_CPU_ENTRY = {"copy_", "convolution", "convolution_backward", "native_layer_norm"}
_LEFT_TO_PYTORCH = {"_fused_sdp_choice", "is_set_to"}
_NARROWED_BY_AUTOCAST = ("linear", "matmul", "conv2d", "scaled_dot_product_attention")


class Event:
    def __init__(self, copies):
        self.copies, self.is_known_to_be_over = copies, False

    def query(self):
        self.is_known_to_be_over = True
        return True

    def synchronize(self):
        if not self.is_known_to_be_over:
            backend.note_wait("an event")


class Stream:
    """Everything runs at once. A stream only keeps track of what a real one would be racing."""

    def __init__(self, device=None):
        self.copies = []

    def record_event(self):
        copies, self.copies = self.copies, []
        return Event(copies)

    def wait_event(self, event):
        for memory in event.copies:
            memory.owed.discard("wait_event")


class Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def __init__(self):
        self.waits, self.held, self.peak, self.limit = [], 0, 0, float("inf")
        self.side_copies = 0
        self.generator = torch.Generator()
        self.Stream, self.computing, self._thread = Stream, Stream(), threading.local()
        self._accounts = threading.RLock()

    def note_wait(self, reason):
        frame = sys._getframe()
        while frame and not frame.f_globals["__name__"].startswith("glassrun"):
            frame = frame.f_back
        # glassrun's own threads wait so that training need not.
        if not threading.current_thread().name.startswith(("glassrun", "summaries")):
            place = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"
            self.waits.append(f"{reason} at {place}")

    def account(self, size):
        with self._accounts:
            if size > 0 and self.held + size > self.limit:
                raise torch.OutOfMemoryError(f"{self.held} + {size} bytes exceed {self.limit}.")
            self.held += size
            self.peak = max(self.peak, self.held)

    def max_memory_allocated(self, device=None):
        return self.peak

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        self.note_wait("synchronize")

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.computing)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before


backend = Backend()
backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
DEVICE = torch.device(NAME, 0)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _as_ours(host, tensor=None):
    """A tensor on the device that has the memory of `host`."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"The device {NAME} has no {host.dtype}.")
    real = host.untyped_storage()
    backend.account(real.nbytes())
    weakref.finalize(real, backend.account, -real.nbytes())
    memory = torch._C._construct_storage_from_data_pointer(real.data_ptr(), DEVICE, real.nbytes())
    memory.real, memory.owed = real, set()
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, memory, *layout
    )
    return tensor


def _as_host(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
    memory = tensor.untyped_storage()
    if memory.owed:
        raise RuntimeError(f"A tensor from another stream is used without {sorted(memory.owed)}.")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=_HOST).set_(memory.real, *layout)


def _check_copy(target, source, non_blocking=False):
    if torch.is_tensor(source) and _is_ours(target) != _is_ours(source):
        is_staged = _is_ours(source) or source.is_pinned() or source.nbytes <= _STAGED_BYTES
        if not (non_blocking and is_staged):
            backend.note_wait(f"a copy to the {'device' if _is_ours(target) else 'host'}")


def _check(name, arguments, leaves):
    strays = [one for one in leaves if torch.is_tensor(one) and one.ndim and not _is_ours(one)]
    if name == "copy_":
        _check_copy(*arguments)
    elif name in _INDEXING and _is_ours(arguments[0]):
        if strays or any(one is not None and one.dtype == torch.bool for one in arguments[1]):
            backend.note_wait("indexing by a mask, or from the host")
    elif strays or any(isinstance(one, torch.Generator) for one in leaves):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
    elif name in _READ_BACK:
        backend.note_wait(name)


@contextlib.contextmanager
def _own_generator():
    of_host = torch.get_rng_state()
    torch.set_rng_state(backend.get_rng_state())
    try:
        yield
    finally:
        backend.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


def _run(operator, name, *arguments, **options):
    if not torch._C._should_allow_numbers_as_tensors(name):  # Python gets these unwrapped.
        arguments = [
            torch.tensor(one)
            if isinstance(one, int | float) and str(slot.type) == "Tensor"
            else one
            for one, slot in zip(arguments, operator._schema.arguments, strict=False)
        ]
    leaves, nesting = trees.tree_flatten((arguments, options))
    _check(name, arguments, leaves)
    twins = [
        _as_host(one) if _is_ours(one) else _HOST if isinstance(one, torch.device) else one
        for one in leaves
    ]
    host_arguments, host_options = trees.tree_unflatten(twins, nesting)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with _own_generator() if draws else contextlib.nullcontext():
        result = operator(*host_arguments, **host_options)
    given = {id(twin): one for one, twin in zip(leaves, twins, strict=True)}
    for one, twin in zip(leaves, twins, strict=True):
        if _is_ours(one) and one.shape != twin.shape:  # It was resized, as `out` may be.
            _as_ours(twin, one)
    if name == "copy_" and (stream := backend.current_stream()) is not backend.computing:
        backend.side_copies += 1
        stream.copies.append(memory := arguments[0].untyped_storage())
        memory.owed = {"wait_event", "record_stream"}
    return trees.tree_map_only(
        torch.Tensor, lambda one: given[id(one)] if id(one) in given else _as_ours(one), result
    )


def _to_copy(tensor, *, non_blocking=False, pin_memory=None, **options):
    """PyTorch's own asks the backend for pinned memory, which only C++ can supply."""
    return torch.empty_like(tensor, **options).copy_(tensor, non_blocking)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    gates = gates if input_bias is None else gates + input_bias + hidden_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _autocast(operator, dtype, *arguments, **options):
    def cast(tensor):
        return tensor.to(dtype or torch.get_autocast_dtype(NAME))

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        arguments = trees.tree_map_only(
            torch.Tensor, lambda one: cast(one) if one.is_floating_point() else one, arguments
        )
        return operator(*arguments, **options)


def _register_operators():
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if space != "aten" or name in _LEFT_TO_PYTORCH:
            continue
        is_primitive = has(full_name, "CPU") or overloaded in _WITHOUT_CPU_ENTRY
        if is_primitive and not has(full_name, "CompositeImplicitAutograd"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if operator.is_view or name == "set_":  # These touch no values.
                kernel = functools.partial(operator.redispatch, _CPU_KERNEL)
            else:
                kernel = functools.partial(_run, operator, name)
            aten.impl(operator, kernel, "PrivateUse1")
    aten.impl("_to_copy", _to_copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    casts = {getattr(torch.ops.aten, name).default: None for name in _NARROWED_BY_AUTOCAST}
    casts[torch.ops.aten.lstm.input] = torch.float16
    casts[torch.ops.aten.layer_norm.default] = torch.float32
    for operator, dtype in casts.items():
        aten.impl(operator, functools.partial(_autocast, operator, dtype), "AutocastPrivateUse1")
    return aten, others


def _replace_what_only_cpp_can_register():
    """Pinned memory, streams, and the allocation of a bare storage, which deepcopy needs."""
    empty_like, clone = torch.empty_like, torch.UntypedStorage.clone

    def cloned(memory):
        if memory.device.type != NAME:
            return clone(memory)
        return _as_ours(
            torch.empty(0, dtype=torch.uint8).set_(clone(memory.real))
        ).untyped_storage()

    def empty_like_or_pinned(tensor, *, pin_memory=False, **options):
        result = empty_like(tensor, **options)
        if pin_memory:
            result.untyped_storage().pinned = True
        return result

    torch.empty_like, torch.UntypedStorage.clone = empty_like_or_pinned, cloned
    torch.Tensor.is_pinned = lambda self: hasattr(self.untyped_storage(), "pinned")
    torch.Tensor.record_stream = lambda self, _: self.untyped_storage().owed.discard(
        "record_stream"
    )


_libraries = _register_operators()  # Registrations last as long as these do.
_replace_what_only_cpp_can_register()
