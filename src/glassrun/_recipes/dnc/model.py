"""A controller network, joined to a memory by one write head and several read heads."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from glassrun import GlassrunError, GlassrunWarning, probe
from glassrun._recipes.dnc import memory as ops

# Ages run to the number of slots and cosines only to 1, so content must start out the stronger.
_AGE_SCALE = 4


class State(NamedTuple):
    """As few tensors as will do, since each costs time on its way through the compiled cell."""

    memory: Tensor  # [batch, slots, width]
    links: Tensor  # [batch, slots, slots]
    precedence: Tensor  # [batch, slots]
    usage: Tensor  # [batch, slots], counting the last write; or else each slot's age
    read_weights: Tensor  # [batch, heads, slots]
    features: Tensor  # [batch, hidden + heads * width]: the controller's output, and what was read
    cell: Tensor  # [batch, hidden], which only the LSTM uses


class DNC(nn.Module):
    """A differentiable neural computer: `[batch, time, inputs]` to `[batch, time, outputs]`.

        model = DNC(6, 5, slots=16)
        logits = model(inputs)
        model.slots = 128  # no weight depends on it

    `masked_lookup`, `wipe_freed` and `sharpen_links` are the three improvements of Csordás and
    Schmidhuber (2019). `addressing="age"` puts each slot's age in place of usage and links. With
    `residual`, the memory stores its inputs and finds like ones before any training.
    `compile_cell` compiles the time step for training.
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
        addressing: Literal["links", "age"] = "links",
        residual: bool = False,
        compile_cell: bool = False,
    ) -> None:
        super().__init__()
        if controller not in ("lstm", "feedforward"):
            raise GlassrunError(f"controller must be 'lstm' or 'feedforward', not {controller!r}.")
        _check_positive(hidden_size=hidden_size, slots=slots, width=width, read_heads=read_heads)
        if addressing not in ("links", "age"):
            raise GlassrunError(f"addressing must be 'links' or 'age', not {addressing!r}.")
        if addressing == "age" and (wipe_freed or sharpen_links):
            raise GlassrunError(
                "With addressing='age' the DNC frees no slots and has no links. Set wipe_freed and "
                "sharpen_links to false."
            )
        if residual and input_size != width:
            raise GlassrunError(
                "With residual=True the DNC writes its inputs to the memory, so its width must be "
                f"theirs, {input_size}. It is {width}."
            )
        self.slots, self.compile_cell = slots, compile_cell
        self._by_age, self._residual = addressing == "age", residual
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
        if self._by_age:
            del self._fields["free_gates"], self._fields["read_modes"]
            self._fields |= {"recency": (read_heads, 1), "direction": (read_heads, 1)}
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
        if residual:
            self._start_as_associative_memory()

    @torch.no_grad()
    def _start_as_associative_memory(self) -> None:
        """Left to chance, writes blur before look-ups are of use, and then neither is learnt."""
        starts = {"allocation_gate": 4, "write_gate": 4, "erase_vector": 4, "free_gates": -4}
        starts |= {"read_strengths": 1, "write_strength": 1, "recency": 1}
        for name, bias in zip(self._fields, self.interface.bias.split(self._sizes), strict=True):
            bias.fill_(starts.get(name, 0))

    def forward(self, inputs: Tensor) -> Tensor:
        """Each sequence begins with an empty memory."""
        size = self.from_input.in_features
        if inputs.ndim != 3 or inputs.shape[2] != size or not inputs.shape[1]:
            raise GlassrunError(
                f"The DNC expects inputs of shape [batch, time, {size}] with at least one time "
                f"step, but found {list(inputs.shape)}."
            )
        with torch.autocast(inputs.device.type, enabled=False):
            features = [state.features for state in self._states(inputs)][1:]
            return self.output(torch.stack(features, 1))  # type: ignore[no-any-return]

    def _states(
        self, inputs: Tensor, state: State | None = None, *, writes: bool = True
    ) -> Iterator[State]:
        """The first state, and the one after each time step.

        Turn autocast off: weightings that are multiplied over many steps need float32.
        """
        _check_positive(slots=self.slots)
        # What does not depend on the state is computed for all time steps at once.
        inputs = inputs.to(self.from_input.weight.dtype).transpose(0, 1)
        projected = self.from_input(inputs)
        projected = torch.cat([projected, inputs], -1) if self._residual else projected
        compiled = self.compile_cell and self.training and torch.is_grad_enabled()
        compiled = compiled and not torch.compiler.is_compiling()
        yield (state := state or self._empty_state(projected[0], requires_grad=compiled))
        for time in range(len(steps := projected.unbind())):
            state = (self._compiled_step if compiled else self._step)(steps[time], state, writes)
            yield state

    def _empty_state(self, like: Tensor, *, requires_grad: bool) -> State:
        """With `requires_grad`, the first step looks like the others, and shares their graph."""

        def full(*shape: int, value: float = 0) -> Tensor:
            tensor = like.new_full((like.shape[0], *shape), value)
            return tensor.requires_grad_() if requires_grad else tensor

        slots, heads = self.slots, self._heads
        linked = 0 if self._by_age else slots
        return State(
            memory=full(slots, self._width, value=ops.EPSILON),
            links=full(linked, linked),
            precedence=full(linked),
            usage=like.new_full((like.shape[0], slots), slots) if self._by_age else full(slots),
            read_weights=full(heads, slots),
            features=full(self.output.in_features),
            cell=full(self._hidden_size),
        )

    def _compiled_step(self, projected: Tensor, state: State, writes: bool) -> State:
        if not self.compile_cell:
            return self._step(projected, state, writes)
        try:
            return _compile(DNC._step)(self, projected, state, writes)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
        # If the plain step fails too, the compiler was not to blame, and that error is the clearer.
        state = self._step(projected, state, writes)
        self.compile_cell = False
        needs = "a C++ compiler" if projected.is_cpu else "Triton and a C++ compiler"
        message = (
            f"The DNC runs uncompiled, and so more slowly ({reason}). "
            f"Install {needs}, or set compile_cell=False."
        )
        warnings.warn(message, GlassrunWarning, stacklevel=2)
        return state

    def _step(self, projected: Tensor, state: State, writes: bool) -> State:
        if self._residual:
            projected, inputs = projected.split([self.from_input.out_features, self._width], -1)
        hidden, cell = self._control(projected, state)
        parts = self.interface(hidden).split(self._sizes, -1)
        raw = {
            name: part.unflatten(-1, shape)
            for (name, shape), part in zip(self._fields.items(), parts, strict=True)
        }
        if self._residual:
            for name in ("write_key", "write_vector", "read_keys"):
                raw[name] = raw[name] + inputs[:, None]
            last_read = state.features[:, self._hidden_size :].unflatten(-1, (self._heads, -1))
            raw["read_keys"] = raw["read_keys"] + last_read
        state = self._write(raw, state) if writes else state
        read_weights = probe("read_weights", self._read_weights(raw, state))
        vectors = probe("read_vectors", ops.read(state.memory, read_weights))
        features = torch.cat([hidden, vectors.flatten(1)], -1)
        return State(*state[:4], read_weights, features, cell)

    def _write(self, raw: dict[str, Tensor], state: State) -> State:
        memory, links, precedence, usage = state[:4]
        if self._by_age:
            allocation = ops.oldest(usage)
        else:
            retained = ops.retention(_gate(raw, "free_gates"), state.read_weights)
            usage = probe("usage", usage * retained)
            allocation = ops.allocation(usage)
        by_content = self._look_up(raw, memory, "write_key", "write_strength", "write_mask")
        by_allocation = probe("allocation", allocation)[:, None]
        chosen = torch.lerp(by_content, by_allocation, _gate(raw, "allocation_gate"))
        weights = probe("write_weights", (_gate(raw, "write_gate") * chosen).squeeze(1))

        memory = memory * retained[:, :, None] if self._wipe_freed else memory
        vector = probe("write_vector", raw["write_vector"])
        memory = probe("memory", ops.write(memory, weights, _gate(raw, "erase_vector"), vector))
        # Learning is steadier when a write is not credited for the usage that it causes.
        if self._by_age:
            usage = probe("ages", (usage + 1) * (1 - weights.detach()))
        else:
            links = probe("links", ops.next_links(links, precedence, weights))
            precedence = probe("precedence", ops.next_precedence(precedence, weights))
            usage = ops.usage_after_write(usage, weights.detach())
        return State(memory, links, precedence, usage, *state[4:])

    def _read_weights(self, raw: dict[str, Tensor], state: State) -> Tensor:
        names = ("read_keys", "read_strengths", "read_masks")
        if self._by_age:
            recency = probe("recency", raw["recency"] / _AGE_SCALE)
            direction = probe("direction", raw["direction"])
            bias = ops.age_bias(state.usage, state.read_weights, recency, direction)
            return self._look_up(raw, state.memory, *names, bias)
        backward, forward = ops.follow_links(state.links, state.read_weights)
        if "sharpness" in raw:
            first, second = probe("sharpness", 1 + F.softplus(raw["sharpness"])).split(1, -1)
            backward, forward = ops.sharpen(backward, first), ops.sharpen(forward, second)
        content = self._look_up(raw, state.memory, *names)
        modes: list[Tensor] = probe("read_modes", raw["read_modes"].softmax(-1)).split(1, -1)
        return modes[0] * backward + modes[1] * content + modes[2] * forward

    def _look_up(
        self,
        raw: dict[str, Tensor],
        memory: Tensor,
        keys: str,
        strengths: str,
        masks: str,
        bias: Tensor | None = None,
    ) -> Tensor:
        strength = 1 + F.softplus(raw[strengths])
        return ops.content_weights(
            memory,
            probe(keys, raw[keys]),
            probe(strengths, _AGE_SCALE * strength if self._by_age else strength),
            _gate(raw, masks) if masks in raw else None,
            bias,
        )

    def _control(self, projected: Tensor, state: State) -> tuple[Tensor, Tensor]:
        if not self._lstm:
            reads = state.features[:, self._hidden_size :]
            first = (projected + self.from_state(reads)).tanh()
            return self.second_layer(first).tanh(), state.cell
        gates = projected + self.from_state(state.features)
        enter, forget, candidate, leave = gates.chunk(4, -1)
        cell = forget.sigmoid() * state.cell + enter.sigmoid() * candidate.tanh()
        return leave.sigmoid() * cell.tanh(), cell


def _gate(raw: dict[str, Tensor], name: str) -> Tensor:
    return probe(name, raw[name].sigmoid())


@functools.cache
def _compile(step: Callable[..., State]) -> Callable[..., State]:
    # The tensors are so small that allocating and checking them in Python would show.
    return torch.compile(step, options={"cpp_wrapper": True, "size_asserts": False})


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise GlassrunError(f"The DNC's {name} must be at least 1, but it is {size}.")
