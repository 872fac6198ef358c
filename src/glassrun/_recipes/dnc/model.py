"""A controller network, joined to a memory by one write head and several read heads."""

import functools
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun import GlassrunError, GlassrunWarning, probe
from glassrun._recipes.dnc import memory as ops


class State(NamedTuple):
    """As few tensors as will do, since each costs time on its way through the compiled cell."""

    memory: Tensor  # [batch, slots, width]
    links: Tensor  # [batch, slots, slots]
    precedence: Tensor  # [batch, slots]
    usage: Tensor  # [batch, slots], counting the last write
    read_weights: Tensor  # [batch, heads, slots]
    features: Tensor  # [batch, hidden + heads * width]: the controller's output, and what was read
    cell: Tensor  # [batch, hidden], which only the LSTM uses


class DNC(nn.Module):
    """A differentiable neural computer: `[batch, time, inputs]` to `[batch, time, outputs]`.

        model = DNC(6, 5, slots=16)
        logits = model(inputs)
        model.slots = 128  # no weight depends on it

    `masked_lookup`, `wipe_freed` and `sharpen_links` are the three improvements of Csordás and
    Schmidhuber (2019). `compile_cell` compiles the time step for training.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        controller: Literal["lstm", "feedforward"] = "lstm",
        hidden_size: int = 64,
        slots: int = 32,
        width: int = 16,
        read_heads: int = 1,
        masked_lookup: bool = False,
        wipe_freed: bool = False,
        sharpen_links: bool = False,
        compile_cell: bool = False,
    ) -> None:
        super().__init__()
        if controller not in ("lstm", "feedforward"):
            raise GlassrunError(f"controller must be 'lstm' or 'feedforward', not {controller!r}.")
        _check_positive(hidden_size=hidden_size, slots=slots, width=width, read_heads=read_heads)
        self.slots, self.compile_cell = slots, compile_cell
        self._width, self._heads, self._hidden_size = width, read_heads, hidden_size
        self._lstm, self._wipe_freed = controller == "lstm", wipe_freed
        # What the controller tells the memory, as (heads, values for each).
        self._fields = {
            "write_key": (1, width),
            "write_strength": (1, 1),
            "erase_vector": (1, width),
            "write_vector": (1, width),
            "allocation_gate": (1, 1),
            "write_gate": (1, 1),
            "free_gates": (read_heads, 1),
            "read_keys": (read_heads, width),
            "read_strengths": (read_heads, 1),
            "read_modes": (read_heads, 3),
        }
        if masked_lookup:
            self._fields |= {"write_mask": (1, width), "read_masks": (read_heads, width)}
        if sharpen_links:
            self._fields |= {"sharpness": (read_heads, 2)}
        self._sizes = [heads * size for heads, size in self._fields.values()]

        reads = read_heads * width
        first_layer = 4 * hidden_size if self._lstm else hidden_size
        self.from_input = nn.Linear(input_size, first_layer)
        self.from_state = nn.Linear(reads + self._lstm * hidden_size, first_layer, bias=False)
        if not self._lstm:
            self.second_layer = nn.Linear(hidden_size, hidden_size)
        self.interface = nn.Linear(hidden_size, sum(self._sizes))
        self.output = nn.Linear(hidden_size + reads, output_size)

    def forward(self, inputs: Tensor) -> Tensor:
        """Each sequence begins with an empty memory."""
        _check_positive(slots=self.slots)
        size = self.from_input.in_features
        if inputs.ndim != 3 or inputs.shape[2] != size or not inputs.shape[1]:
            raise GlassrunError(
                f"The DNC expects inputs of shape [batch, time, {size}] with at least one time "
                f"step, but found {list(inputs.shape)}."
            )
        # Weightings that are multiplied over many steps do not survive half precision.
        with torch.autocast(inputs.device.type, enabled=False):
            # What does not depend on the state is computed for all time steps at once.
            projected = self.from_input(inputs.to(self.from_input.weight.dtype).transpose(0, 1))
            compiled = self.compile_cell and self.training and torch.is_grad_enabled()
            compiled = compiled and not torch.compiler.is_compiling()
            state = self._empty_state(projected[0], requires_grad=compiled)
            features = []
            for time in range(len(steps := projected.unbind())):
                state = (self._compiled_step if compiled else self._step)(steps[time], state)
                features.append(state.features)
            return self.output(torch.stack(features, 1))  # type: ignore[no-any-return]

    def _empty_state(self, like: Tensor, *, requires_grad: bool) -> State:
        """With `requires_grad`, the first step looks like the others, and shares their graph."""

        def full(*shape: int, value: float = 0) -> Tensor:
            tensor = like.new_full((like.shape[0], *shape), value)
            return tensor.requires_grad_() if requires_grad else tensor

        slots, heads = self.slots, self._heads
        return State(
            memory=full(slots, self._width, value=ops.EPSILON),
            links=full(slots, slots),
            precedence=full(slots),
            usage=full(slots),
            read_weights=full(heads, slots),
            features=full(self.output.in_features),
            cell=full(self._hidden_size),
        )

    def _compiled_step(self, projected: Tensor, state: State) -> State:
        if not self.compile_cell:
            return self._step(projected, state)
        try:
            return _compile(DNC._step)(self, projected, state)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
        # If the plain step fails too, the compiler was not to blame, and that error is the clearer.
        state = self._step(projected, state)
        self.compile_cell = False
        needs = "a C++ compiler" if projected.is_cpu else "Triton and a C++ compiler"
        message = (
            f"The DNC runs uncompiled, and so more slowly ({reason}). "
            f"Install {needs}, or set compile_cell=False."
        )
        warnings.warn(message, GlassrunWarning, stacklevel=2)
        return state

    def _step(self, projected: Tensor, state: State) -> State:
        hidden, cell = self._control(projected, state)
        parts = self.interface(hidden).split(self._sizes, -1)
        raw = {
            name: part.unflatten(-1, shape)
            for (name, shape), part in zip(self._fields.items(), parts, strict=True)
        }

        def gate(name: str) -> Tensor:
            return probe(name, raw[name].sigmoid())

        def look_up(memory: Tensor, keys: str, strengths: str, masks: str) -> Tensor:
            return ops.content_weights(
                memory,
                probe(keys, raw[keys]),
                probe(strengths, 1 + F.softplus(raw[strengths])),
                gate(masks) if masks in raw else None,
            )

        retained = ops.retention(gate("free_gates"), state.read_weights)
        usage = probe("usage", state.usage * retained)
        by_content = look_up(state.memory, "write_key", "write_strength", "write_mask")
        by_allocation = probe("allocation", ops.allocation(usage))[:, None]
        chosen = torch.lerp(by_content, by_allocation, gate("allocation_gate"))
        write_weights = probe("write_weights", (gate("write_gate") * chosen).squeeze(1))

        memory = state.memory * retained[:, :, None] if self._wipe_freed else state.memory
        vector = probe("write_vector", raw["write_vector"])
        memory = probe("memory", ops.write(memory, write_weights, gate("erase_vector"), vector))
        links = probe("links", ops.next_links(state.links, state.precedence, write_weights))
        precedence = probe("precedence", ops.next_precedence(state.precedence, write_weights))

        backward, forward = ops.follow_links(links, state.read_weights)
        if "sharpness" in raw:
            first, second = probe("sharpness", 1 + F.softplus(raw["sharpness"])).split(1, -1)
            backward, forward = ops.sharpen(backward, first), ops.sharpen(forward, second)
        content = look_up(memory, "read_keys", "read_strengths", "read_masks")
        modes = probe("read_modes", raw["read_modes"].softmax(-1)).split(1, -1)
        read_weights = modes[0] * backward + modes[1] * content + modes[2] * forward
        read_weights = probe("read_weights", read_weights)
        vectors = probe("read_vectors", ops.read(memory, read_weights))
        # Learning is steadier when a write is not credited for the usage that it causes.
        usage = ops.usage_after_write(usage, write_weights.detach())
        features = torch.cat([hidden, vectors.flatten(1)], -1)
        return State(memory, links, precedence, usage, read_weights, features, cell)

    def _control(self, projected: Tensor, state: State) -> tuple[Tensor, Tensor]:
        if not self._lstm:
            reads = state.features[:, self._hidden_size :]
            first = (projected + self.from_state(reads)).tanh()
            return self.second_layer(first).tanh(), state.cell
        gates = projected + self.from_state(state.features)
        enter, forget, candidate, leave = gates.chunk(4, -1)
        cell = forget.sigmoid() * state.cell + enter.sigmoid() * candidate.tanh()
        return leave.sigmoid() * cell.tanh(), cell


@functools.cache
def _compile(step: Callable[..., State]) -> Callable[..., State]:
    # The tensors are so small that allocating and checking them in Python would show.
    return torch.compile(step, options={"cpp_wrapper": True, "size_asserts": False})


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise GlassrunError(f"The DNC's {name} must be at least 1, but it is {size}.")
