"""What the optimizer does with the gradients, in a short trial of real steps."""

import statistics
from contextlib import suppress

from glassrun._checks.lab import Lab
from glassrun._checks.registry import finds, listed
from glassrun._checks.report import NotRun
from glassrun._checks.trial import Trial, train, trial_of
from glassrun._checks.watchers import rms

_OTHER_CAUSES = ["first-loss", "loss-sign", "sorted-data", "saturated-units", "identical-units"]


def _trial(lab: Lab) -> Trial:
    if not lab.knows_optimizer:
        raise NotRun("no optimizer was given")
    return trial_of(lab)


def _went_wrong(lab: Lab, trial: Trial) -> str | None:
    """What a rate that is too high would have done, if the trial shows it."""
    steps, start = len(trial.losses), statistics.median(seen.loss for seen in lab.seen)
    if not trial.is_finite:
        return f"the loss diverged from {start:.4g} and was not finite at step {steps + 1}"
    size, peak = max(abs(start), 1e-12), max(trial.losses)
    usual = max(seen.loss for seen in lab.seen)
    # Adversaries push each other's losses up, and a loss near zero has no size to go by.
    slack = 10 * max(size, 1) if lab.setup.custom_update or start <= 0 else 0.5 * size
    if min(trial.end, trial.loss_after + start - lab.first.loss) > usual + slack:
        return f"the loss diverged from {start:.4g} to {trial.end:.4g} in {steps} steps"
    if peak > usual + 10 * slack:
        return f"the loss shot up from {start:.4g} to {peak:.4g}, and ended at {trial.end:.4g}"
    before = max((node.facts["dead"] for node in lab.first.having("dead")), default=0)
    for node in trial.dead:
        if node.facts["dead"] >= 0.85 > before + 0.2 and node.module is not None:
            return f"{node.facts['dead']:.0%} of the ReLUs in {node.place} died in {steps} steps"
    return None


def _best_below(lab: Lab, factor: float, trial: Trial) -> tuple[float, Trial]:
    """The first rate that is stable is often still too high to learn well."""
    with suppress(NotRun):  # The finding stands if the time is up.
        for _ in range(2):
            if not (lower := train(lab, factor / 3)).is_finite or lower.end >= trial.end:
                break
            factor, trial = factor / 3, lower
    return factor, trial


@finds("high-rate", unless=[*_OTHER_CAUSES, "weight-decay"])
def high_rate(lab: Lab) -> str | None:
    trial = _trial(lab)
    if not (symptom := _went_wrong(lab, trial)):
        return None
    rate = max(trial.rates or [float(group.get("lr") or 0) for group in lab.groups])
    for factor in (1 / 30, 1 / 1000):
        calmer = train(lab, factor)
        if not calmer.is_finite or _went_wrong(lab, calmer):
            continue
        if calmer.loss_after > lab.first.loss and calmer.end > lab.first.loss:
            break
        if (
            trial.is_finite
            and trial.end - calmer.end < 0.25 * abs(calmer.end)
            and (max(trial.losses) < 30 * abs(lab.first.loss) or trial.end < 0.1 * lab.first.loss)
        ):
            return None  # It recovered, and did as well.
        factor, calmer = _best_below(lab, factor, calmer)
        return (
            f"The learning rate is too high: at {rate:.3g}, {symptom}. Lower it to "
            f"{rate * factor:.2g}, at which the same steps ended at {calmer.end:.4g}."
        )
    if (
        trial.is_finite
        and calmer.is_finite
        and _went_wrong(lab, calmer)
        and trial.end - calmer.end <= abs(calmer.end)
    ):
        return None  # The loss grows by itself, as when a term is phased in.
    return (
        f"Training is unstable: at a learning rate of {rate:.3g}, {symptom}, and a much lower "
        "rate did not make it fall. Either the rate is far too high, or the update goes uphill "
        "(gradient ascent, or a wrong sign in a backward pass), or an operation overflows."
    )


def _planned_rates(lab: Lab) -> list[float]:
    """The largest rate at each step of the run, or of its first 5,000."""
    assert lab.setup.planned_rates
    lab.reset()
    return lab.setup.planned_rates(min(lab.setup.steps or 5000, 5000))


@finds("schedule")
def schedule(lab: Lab) -> str | None:
    total = lab.setup.steps
    if not total or not (lab.setup.planned_rates):
        raise NotRun("there is no schedule over a known number of steps")
    rates = _planned_rates(lab)
    peak = max(rates)
    last_alive = max((n for n, rate in enumerate(rates, 1) if rate > 1e-3 * peak), default=0)
    if last_alive < min(0.3 * total, len(rates)) and total >= 20:
        return (
            f"The learning rate schedule decays too early: after step {last_alive} of {total} the "
            f"rate is below a thousandth of its peak of {peak:.3g}, so the rest of the run learns "
            "nothing. A scheduler moves at every step, not every epoch: give its periods in steps."
        )
    warmup = lab.setup.warmup
    if warmup > 2 * total >= 100:
        return (
            f"The warm-up takes {warmup} steps and the run only {total}, so the learning rate "
            f"never gets beyond {total / warmup:.1%} of its peak. Shorten the warm-up."
        )
    return None


@finds("weight-decay", unless=["first-loss", "zero-gradients"])
def weight_decay(lab: Lab) -> str | None:
    trial, decay = _trial(lab), max(g.get("weight_decay", 0) for g in lab.groups)
    sizes = [size for name, size in trial.size.items() if lab.weights[name].ndim > 1]
    learns = trial.loss_after < 0.7 * lab.first.loss
    if decay < 0.1 or not sizes or statistics.median(sizes) > 0.5 or learns or not trial.is_finite:
        return None
    return (
        f"The weight decay of {decay:g} is too strong: in {len(trial.losses)} steps the weights "
        f"shrank to {statistics.median(sizes):.1%} of their size, while the loss went from "
        f"{lab.first.loss:.4g} to {trial.loss_after:.4g}. Lower weight_decay."
    )


@finds("low-rate", unless=["schedule", "zero-gradients", "vanishing-gradients", "ignored-input"])
def low_rate(lab: Lab) -> str | None:
    trial, steps = _trial(lab), len(trial_of(lab).losses)
    optimized = set(lab.optimized)
    moved = {
        k: trial.moved[k] for k, w in lab.weights.items() if k in trial.pushed and w in optimized
    }
    if not moved or not trial.is_finite:
        raise NotRun("the trial gave no gradients to go by")
    halves = [k for k in moved if lab.weights[k].itemsize < 4 and lab.weights[k].ndim > 1]
    if halves and statistics.median(trial.unchanged[name] for name in halves) > 0.6:
        return (
            f"{listed(halves)} are kept in {lab.weights[halves[0]].dtype}, and most of their "
            f"entries did not change in {steps} steps: the updates are lost to rounding. Keep the "
            "weights in float32, and use autocast for low precision."
        )
    scheduled = lab.setup.planned_rates
    peak = max(_planned_rates(lab) if scheduled else trial.rates)
    usual = statistics.mean(trial.rates)
    # During a warm-up, the steps to come are larger by this much.
    pace = max(moved.values()) / steps * (peak / usual if usual else 1)
    progress = abs(trial.loss_after - lab.first.loss) / max(abs(lab.first.loss), 1e-12)
    if pace < 1.5e-5 and progress < 0.02 and pace * (lab.setup.steps or 0) < 0.3:
        others = ["the gradient clipping"] * (lab.setup.clips)
        others += ["that the update rule calls apply()"] * (lab.setup.custom_update)
        return (
            f"The weights barely move: at a learning rate of {peak:.3g}, {steps} steps changed "
            f"none by more than {max(moved.values()):.2g} of its size, and the loss went from "
            f"{lab.first.loss:.5g} to {trial.loss_after:.5g}. The learning rate is too low, or the "
            f"loss is scaled down. Raise it{''.join(f', and check {one}' for one in others)}."
        )
    still = [k for k, share in moved.items() if not share and lab.weights[k].ndim > 1]
    if still and lab.setup.custom_update and steps >= 16:
        return (
            f"{listed(still)} get a gradient but were never updated in {steps} steps. The update "
            "rule does not step their optimizer, or its learning rate is zero."
        )
    lab.reset()
    resting = {w for g in lab.groups if g.get("lr") == 0 for w in g["params"]}
    if not scheduled and (names := [name for name in still if lab.weights[name] in resting]):
        return (
            f"{listed(names)} are in a parameter group whose learning rate is zero, and were never "
            f"updated in {steps} steps. Give the group a rate, or freeze them."
        )
    return None


@finds("target-scale", level="warning", unless=["input-scale", "target-range", "broadcast"])
def target_scale(lab: Lab) -> str | None:
    main = lab.first.main
    if main.kind != "values":
        raise NotRun("this is no regression")
    wanted, size = rms(main.target), rms(main.prediction)
    if wanted < 300 or wanted < 300 * size:
        return None
    trial, total = _trial(lab), lab.setup.steps or 1000
    gain = 1 - trial.loss_after / lab.first.loss
    if not 0 <= gain * total / max(1, len(trial.losses)) < 0.05:
        return None
    return (
        f"The targets are not normalised: their scale is {wanted:.3g} and the outputs' {size:.2g}, "
        f"and {len(trial.losses)} steps lowered the loss by only {gain:.3%}. At this pace the "
        "model will not reach them. Standardise the targets, and scale the predictions back."
    )
