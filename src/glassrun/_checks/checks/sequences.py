"""Sequences: later tokens that reach a next-token prediction, shifts, and padding."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glassrun._checks import watchers
from glassrun._checks.batches import features_of, picked, with_tensors
from glassrun._checks.checks.leaks import changed, predictions
from glassrun._checks.comparisons import Comparison
from glassrun._checks.lab import Lab, Pass
from glassrun._checks.language_model import language_model
from glassrun._checks.registry import finds
from glassrun._checks.report import NotRun


class Alignment(NamedTuple):
    """The target at each position is the entry of `feature` that comes `shift` later."""

    index: int  # type: ignore[assignment]
    feature: str
    shift: int
    time_first: bool


def _by_time(values: Tensor, positions: int, rows: int, time_first: bool) -> Tensor:
    """As [rows, time, width]."""
    if time_first:
        return values.reshape(positions // rows, rows, -1).transpose(0, 1)
    return values.reshape(rows, positions // rows, -1)


def _positions(comparison: Comparison, sequence: Tensor) -> int:
    return comparison.target.numel() // sequence[0, 0].numel()


def _alignments(seen: Pass, batch: Any) -> Iterator[Alignment]:
    for index, comparison in enumerate(seen.comparisons):
        for name, sequence in features_of(batch).items():
            if name not in comparison.predicted.features or sequence.ndim < 2 or sequence.is_sparse:
                continue
            positions, width = _positions(comparison, sequence), sequence[0, 0].numel()
            length = positions // seen.rows
            if comparison.target.numel() != length * seen.rows * width or length < 3:
                continue
            given = sequence.reshape(seen.rows, -1, width).float()
            for time_first in (False, True) if abs(given.size(1) - length) <= 2 else ():
                layout = positions, seen.rows, time_first
                target = _by_time(comparison.target.cpu().float(), *layout)
                counted = _by_time(comparison.counted.cpu(), *layout)
                for shift in (1, 0, 2, -1):
                    start, stop = max(0, -shift), min(length, given.size(1) - shift)
                    wanted, kept = target[:, start:stop], counted[:, start:stop]
                    same = (wanted == given[:, start + shift : stop + shift])[kept]
                    # An end marker may stand in one of the two, where the other has padding.
                    least = 0.85 if shift == 1 else 0.999
                    if len(same) >= 8 and same.float().mean() > least and wanted[kept].std():
                        yield Alignment(index, name, shift, time_first)
                        break


def _with_other_ending(batch: Any, feature: str, start: int, stop: int | None = None) -> Any:
    def change(name: str, sequence: Tensor) -> Tensor:
        if name != feature:
            return sequence
        result, part = sequence.clone(), sequence[:, start:stop]
        if sequence.is_floating_point():
            result[:, start:stop] = part + sequence.std()
        else:  # Tokens of the batch itself are sure to be in the vocabulary.
            known = sequence.unique()
            other = known[(torch.searchsorted(known, part.contiguous()) + 1) % len(known)]
            result[:, start:stop] = other.where(other >= 0, known[-1]).where(part >= 0, part)
        return result

    return with_tensors(batch, change)


def _effect(lab: Lab, batch: Any, other: Any, found: Alignment, counted: bool = False) -> Tensor:
    """How much the prediction at each position changes, or only at those that are `counted`."""
    lab.need_repeats()
    passes = lab.observe(batch), lab.observe(other)
    comparison = passes[0].comparisons[found.index]
    layout = _positions(comparison, features_of(batch)[found.feature]), passes[0].rows
    old, new = (
        _by_time(one.comparisons[found.index].prediction, *layout, found.time_first)
        for one in passes
    )
    effect = (old - new).abs() * changed(old, new, lab.has_halves)
    if counted:  # Padding on the left may attend to everything, and predict the first token.
        counts = _by_time(comparison.counted, *layout, found.time_first).any(2, keepdim=True)
        effect *= counts & torch.cat([counts[:, :1], counts[:, :-1]], 1)
    return effect.amax((0, 2))


def _middle(batch: Any, feature: str) -> int:
    sequence = features_of(batch)[feature]
    lengths = _lengths(sequence)
    return max(1, int(sequence.size(1) if lengths is None else lengths.max()) // 2)


@finds("future-leak", unless=["row-leak"])
def future_leak(lab: Lab) -> str | None:
    lab.need_rows()
    aligned = [one for one in _alignments(lab.evaluated, lab.batch) if one.shift == 1]
    if not aligned:
        raise NotRun("the loss is no next-token prediction")
    found, few = aligned[0], lab.few
    start = _middle(few, found.feature)
    other = _with_other_ending(few, found.feature, start)
    if not (effect := _effect(lab, few, other, found, counted=True)[:start]).any():
        return None
    return (
        f"The model sees the future: it predicts the next token of {found.feature}, but changing "
        f"the tokens from position {start} on changed {int((effect > 0).sum())} of the {start} "
        f"earlier predictions, by up to {float(effect.max()):.2g}. Later tokens leak in, so the "
        "loss will fall while generation fails. Look for a missing or reversed causal mask, a "
        "bidirectional RNN, a convolution padded on both sides, or a norm or pooling over time. "
        "Have the mask hide every later position, and pad a convolution only on the left."
    )


@finds("label-shift", unless=["row-leak"])
def label_shift(lab: Lab) -> str | None:
    with suppress(NotRun):  # This way also sees into a fused loss.
        return _wrong_shift(language_model(lab).shift, "the loss", "the input")
    lab.need_rows()
    seen = lab.evaluated
    aligned = [
        one for one in _alignments(seen, lab.batch) if seen.comparisons[one.index].kind == "classes"
    ]
    if not aligned:
        raise NotRun("the targets are not the input's tokens")
    if any(one.shift == 1 for one in aligned):
        return None
    found = aligned[0]
    comparison = seen.comparisons[found.index]
    if found.shift:
        return _wrong_shift(found.shift, comparison.node.place, found.feature)
    # The model may shift or mask the tokens itself, so look at what its layers are given.
    tokens = features_of(lab.batch)[found.feature]
    entries = [n.facts["entry"] for n in seen.having("entry") if found.feature in n.features]
    given = [one.cpu() for one in entries if one.ndim == 2 and not one.is_floating_point()]
    shifts_itself = not all(
        any(torch.equal(view, tokens[:, : view.size(1)].to(view.dtype)) for view in (one, one.T))
        for one in given
    )
    if not given or shifts_itself:
        return None
    position = _middle(lab.few, found.feature)
    other = _with_other_ending(lab.few, found.feature, position, position + 1)
    effect = _effect(lab, lab.few, other, found)
    rest = torch.cat([effect[:position], effect[position + 1 :]])
    is_causal = effect[position] > 0 and not effect[:position].any()
    if not is_causal and effect[position] <= 2 * rest.max():
        return None  # It passes through a bottleneck, as in an autoencoder.
    return _wrong_shift(0, comparison.node.place, found.feature)


def _wrong_shift(shift: int, place: str, feature: str) -> str | None:
    if shift == 1:
        return None
    if not shift:
        return (
            f"The target leaks into the input: in {place} each target is the very token of "
            f"{feature} that the model sees at that position, so it learns to copy. The labels are "
            "not shifted by one for next-token prediction, or for a masked language model, the "
            "inputs are not masked. Make each target the token after its input, or hide the "
            "targets' tokens in the input."
        )
    what = (
        "two positions ahead, so the labels are shifted twice. Shift them only once. Hugging Face "
        "models do it themselves, so each label, or its -100, must stand at its own token's place"
        if shift == 2
        else "one position back, so the labels are shifted the wrong way. Use tokens[:, :-1] "
        "as the input and tokens[:, 1:] as the target"
    )
    return f"In {place} each target is the token of {feature} {what}."


def _lengths(sequence: Tensor) -> Tensor | None:
    """Each row's length, if the rows end in padding: a value that nothing else follows."""
    if sequence.is_sparse or sequence.ndim != (3 if sequence.is_floating_point() else 2):
        return None
    if sequence.size(1) < 4 or len(sequence) < 2:
        return None
    if sequence.is_floating_point():
        pads = ~sequence.bool().any(2)
    else:
        pads = sequence == sequence[:, -1].mode().values
    lengths = (~pads).sum(1)
    trailing = torch.equal(pads, torch.arange(pads.size(1)) >= lengths[:, None])
    varied = lengths.min() > 0 and lengths.min() < min(int(lengths.max()), pads.size(1) - 1)
    return lengths if trailing and varied else None


def _padded_inputs(lab: Lab) -> dict[str, Tensor]:
    features = features_of(lab.batch)
    found = {name: _lengths(features[name]) for name in sorted(lab.first.inputs)}
    return {name: lengths for name, lengths in found.items() if lengths is not None}


@finds("padding-leak", unless=["row-leak", "future-leak"])
def padding_leak(lab: Lab) -> str | None:
    lab.need_rows()
    if not (padded := _padded_inputs(lab)):
        raise NotRun("the inputs have no padding")
    lab.need_repeats()
    if lab.evaluated.having("drawn"):
        raise NotRun("the loss draws random numbers")
    ops = {node.op for node in lab.evaluated.used if node.is_activation}
    # A model that picks a position may take the first of the padding for an end marker.
    may_read_one = ops & {"index", "gather"} and "convolution" not in ops
    # A maximum over time shows the padding only in some rows.
    enough = 12 if any("max" in op and "softmax" not in op for op in ops) else 2
    compared: Counter[str] = Counter()
    failure = None
    for name, lengths in padded.items():
        for row in lengths.argsort(stable=True)[:32].tolist():
            if compared[name] == enough:
                break
            batch, length = picked(lab.batch, [row, row]), int(lengths[row])
            try:
                change = _effect_of_padding(lab, batch, name, length)
                if change and may_read_one:
                    change = _effect_of_padding(lab, batch, name, length + 1)
            except (IndexError, RuntimeError) as error:  # A kernel may be wider than the row.
                failure = error
                continue
            compared[name] += change is not None
            if change:
                return (
                    f"Padding leaks into the result: cutting the padding off a row of {name} "
                    f"changed its predictions by up to {change:.2g}. Pass a padding mask to "
                    "attention, leave padding out of any mean or max over time, set it to zero "
                    "before each convolution, and run an RNN only over each row's true length, "
                    "with pack_padded_sequence."
                )
    if not compared.total():
        raise failure or NotRun("no row has padding in all its features")
    return None


def _without_padding(batch: Any, full: int, shortest: int) -> Any:
    """Cut as short as all its sequences of tokens allow. None if one of them fills the row."""

    def trim(length: int, _: str, one: Tensor) -> Tensor:
        if one.shape[1:2] != (full,):
            return one
        end = one[:, length:]
        holds_positions = one.dtype == torch.int64 and (end.diff(dim=1) == 1).all()
        return one[:, :length] if holds_positions or (end == end[:, -1:]).all() else one

    for length in range(shortest, full - 1):
        trimmed = with_tensors(batch, functools.partial(trim, length))
        tokens = (one for one in features_of(trimmed).values() if one.dtype == torch.int64)
        if all(one.shape[1:] != (full,) for one in tokens):
            return trimmed
    return None


def _effect_of_padding(lab: Lab, batch: Any, name: str, length: int) -> float | None:
    """The batch is one row twice, since a program may squeeze a single one away."""
    if (trimmed := _without_padding(batch, features_of(batch)[name].size(1), length)) is None:
        return None
    after, before = lab.observe(trimmed), lab.observe(batch)
    for old, new, usual in zip(*map(predictions, (before, after, lab.evaluated)), strict=False):
        counted = next((one.counted for one in after.comparisons if one.prediction is new), None)
        # The two rows lie one after the other, or else each position has both.
        half = len(new) // 2
        is_twice = half and not changed(new[:half], new[-half:], lab.has_halves).any()
        shared = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=False))
        shared = (slice(half), *shared[1:]) if is_twice else shared
        old, new = old[shared], new[shared]
        change = (old - new).abs() * changed(old, new, lab.has_halves)
        change = change if counted is None else change[counted[shared[: counted.ndim]]]
        least = (0.1 if lab.has_halves else 2e-3) * watchers.rms(usual - usual.mean()) + 1e-5
        if (change > least).any():
            return float(change.nan_to_num().max())
    return 0.0


@finds("padding-in-loss", level="warning", unless=["row-leak"])
def padding_in_loss(lab: Lab) -> str | None:
    lab.need_rows()
    seen = lab.first
    main = seen.main
    positions = main.target.numel()
    if (
        main.kind != "classes"
        or main.pull is None
        or positions % seen.rows
        or positions == seen.rows
    ):
        raise NotRun("the targets are not sequences of classes")
    target, pull = (one.cpu().view(seen.rows, -1) for one in (main.target, main.pull))
    return _counted_padding(lab, target, pull != 0) or _ignored_class(lab, target)


_MASK_BY_LENGTH = (
    "Set the targets to -100 past each row's true length, before any shift, as in "
    "labels.masked_fill(tokens == padding, -100), and leave ignore_index at -100."
)


def _counted_padding(lab: Lab, target: Tensor, trained: Tensor) -> str | None:
    features = features_of(lab.batch)
    lengths = _lengths(target)
    if lengths is None:  # The padding of labels may be a class that also occurs elsewhere.
        alike = (n for k, n in _padded_inputs(lab).items() if features[k].shape[:2] == target.shape)
        lengths = next(alike, None)
    if lengths is None:
        return None
    # The first of them may be the end marker.
    pads = torch.arange(target.size(1)) > lengths[:, None]
    share = float((pads & trained).sum() / trained.sum())
    if not share > 0.05 or len(target[pads].unique()) > 1:
        return None
    return (
        f"The loss counts padding: {share:.0%} of the targets that get a gradient in "
        f"{lab.first.main.node.place} are the padding value {int(target[pads][0])}. Predicting "
        f"padding makes the loss look better than it is. {_MASK_BY_LENGTH}"
    )


def _ignored_class(lab: Lab, target: Tensor) -> str | None:
    """A tagger's ignore_index that also stands amid the targets that count."""
    main, features = lab.first.main, features_of(lab.batch)
    counted = main.counted.cpu().view_as(target)
    amid = ~counted & (counted.cumsum(1) > 0) & (counted.flip(1).cumsum(1).flip(1) > 0)
    if amid.sum() < max(3, 0.01 * int(counted.sum())):
        return None
    if not 0 <= (ignored := int(target[amid][0])) < main.classes:
        return None
    # A model that predicts tokens hides those it is not asked for, and a picture has void pixels.
    is_tagged = any(
        name in _padded_inputs(lab) if one.is_floating_point() else one.max() >= main.classes
        for name, one in features.items()
        if name in lab.first.inputs and one.shape[:2] == target.shape
    )
    labels = (features[name] for name in main.wanted.features)
    if not is_tagged or not any(torch.equal(one.long(), target) for one in labels):
        return None
    return (
        f"ignore_index={ignored} in {main.node.place} drops more than padding: {int(amid.sum())} "
        f"targets of that class stand amid the {int(counted.sum())} that count, so the class is "
        f"never learned. {_MASK_BY_LENGTH} Give -100 to any other position that has no label."
    )
