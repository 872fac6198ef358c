"""Sequences: later tokens that reach a next-token prediction, shifts, and padding."""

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
        "bidirectional RNN, a convolution padded on both sides, or a norm or pooling over time."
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
            "inputs are not masked."
        )
    what = (
        "two positions ahead, so the labels are shifted twice. Hugging Face models shift them "
        "themselves: pass labels=input_ids"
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
    for name, lengths in padded.items():
        chosen = sorted(lengths.argsort(stable=True)[:2].tolist())
        batch = picked(lab.batch, chosen)
        full = features_of(batch)[name].size(1)
        # A little padding stays, since a convolution may read it in place of its own zeros.
        length = min(int(lengths[chosen].max()) + 3, full - 1)
        if length <= lengths[chosen].max():
            continue

        def trim(_: str, one: Tensor, full: int = full, length: int = length) -> Tensor:
            if one.shape[1:2] != (full,):
                return one
            end = one[:, length:]
            holds_positions = one.dtype == torch.int64 and (end.diff(dim=1) == 1).all()
            return one[:, :length] if holds_positions or (end == end[:, -1:]).all() else one

        trimmed = with_tensors(batch, trim)
        tokens = (one for one in features_of(trimmed).values() if one.dtype == torch.int64)
        if any(one.shape[1:] == (full,) for one in tokens):
            continue  # A source is as long as its target by chance, and its mask was cut.
        before, after = lab.observe(batch), lab.observe(trimmed)
        for old, new in zip(predictions(before), predictions(after), strict=False):
            if old.shape != new.shape:
                real = int(lengths[chosen].min()) - 1
                old, new = (_first_position(one, real) for one in (old, new))
            change = float((old - new).abs().max()) if old.numel() else 0
            if change > (0.1 if lab.has_halves else 2e-3) * watchers.rms(old - old.mean()) + 1e-5:
                return (
                    f"Padding leaks into the result: cutting {full - length} padding positions off "
                    f"{name} changed the predictions by up to {change:.2g}. Pass a padding mask to "
                    "attention, leave padding out of any mean or max over time, and take an RNN's "
                    "state at each row's true length, as pack_padded_sequence does."
                )
    return None


def _first_position(prediction: Tensor, count: int) -> Tensor:
    """Of two rows with `count` real positions. It comes first, whether rows or time do."""
    if prediction.ndim > 1 and len(prediction) == 2:
        return prediction[:, : min(count, 1)]
    return prediction[: min(count, 1)]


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
    features = features_of(lab.batch)
    target, pull = (one.cpu().view(seen.rows, -1) for one in (main.target, main.pull))
    lengths = _lengths(target)
    if lengths is None:  # The padding of labels may be a class that also occurs elsewhere.
        alike = (n for k, n in _padded_inputs(lab).items() if features[k].shape[:2] == target.shape)
        lengths = next(alike, None)
    if lengths is None:
        return None
    # The first of them may be the end marker.
    pads = torch.arange(target.size(1)) > lengths[:, None]
    share = float((pads & (pull != 0)).sum() / (pull != 0).sum())
    if not share > 0.05 or len(target[pads].unique()) > 1:
        return None
    return (
        f"The loss counts padding: {share:.0%} of the targets that get a gradient in "
        f"{main.node.place} are the padding value {int(target[pads][0])}. Predicting padding makes "
        "the loss look better than it is. Set ignore_index to it, or mask those positions."
    )
