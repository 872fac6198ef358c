"""Whether each scheduler is stepped, when, with what, and to any effect."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim import lr_scheduler as kinds

from glassrun._checks.report import Finding
from glassrun._recording.loop_checks import periods
from glassrun._recording.loop_checks.loop import Loop, Part, weights_of
from glassrun._recording.source import Site, words_in
from glassrun._recording.watcher import Step

_FOLLOWED_STEPS = 24
_HIGHER_IS_BETTER = {"acc", "accuracy", "auc", "auroc", "f1", "iou", "miou", "dice", "psnr", "bleu"}
_LOWER_IS_BETTER = {"loss", "error", "err", "mse", "mae", "rmse", "perplexity", "ppl", "wer", "cer"}


@dataclass(eq=False)
class _Rates:
    """An optimizer, as its schedulers meet it."""

    updates: int = 0
    first: Any = None
    has_changed: bool = False
    peak: float = 0.0
    at_zero: int = 0
    plan: periods.Plan | None = None
    accumulation: int = 1
    epochs: int = 0  # The loop's count at the last update
    schedules: list["_Schedule"] = field(default_factory=list)  # The latest few


@dataclass(eq=False)
class _Schedule:
    site: Site
    kind: str
    rates: _Rates
    born: tuple[int, int]  # Its optimizer's updates, and the loop's epochs
    is_inner: bool = False  # Another scheduler steps it.
    steps: int = 0
    last: tuple[int, int, int] = (-1, -1, -1)  # Own updates, all updates and backward passes
    history: list[tuple[Site, int, int]] = field(default_factory=list)  # With updates and epochs
    arguments: list[float] = field(default_factory=list)
    set_to: Any = None  # The rate after its last step, until an update has used one
    is_judged: bool = False


class Schedules(Part):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._rates = weakref.WeakKeyDictionary[Optimizer, _Rates]()
        self._schedules = weakref.WeakKeyDictionary[Any, _Schedule]()
        self._updating: weakref.ref[Optimizer] | None = None
        self._depth = 0
        self._scheduled = deque[_Rates](maxlen=16)  # They outlive their optimizers.
        for kind in vars(kinds).values():
            if isinstance(kind, type) and issubclass(kind, kinds.LRScheduler):
                for name, around in (("__init__", self._build), ("step", self._step)):
                    if name in vars(kind):
                        loop.patches.wrap(kind, name, around)

    def _build(self, original: Any, scheduler: Any, *arguments: Any, **options: Any) -> None:
        self._nested(original, scheduler, *arguments, **options)
        if not self._depth:
            self.loop.safely(self._built, scheduler)

    def _step(self, original: Any, scheduler: Any, *arguments: Any, **options: Any) -> Any:
        result = self._nested(original, scheduler, *arguments, **options)
        if not self._depth:
            self.loop.safely(self._stepped, scheduler, *arguments, *options.values())
        return result

    def _nested(self, original: Any, *arguments: Any, **options: Any) -> Any:
        self._depth += 1
        try:
            return original(*arguments, **options)
        finally:
            self._depth -= 1

    def _rates_of(self, optimizer: Any) -> _Rates:
        """A wrapper shares its groups with the optimizer within it."""
        if (rates := self._rates.get(optimizer)) is None:
            group = optimizer.param_groups[0]
            same = (one for key, one in self._rates.items() if key.param_groups[0] is group)
            rates = self._rates[optimizer] = next(same, None) or _Rates()
        return rates

    def _built(self, scheduler: Any) -> None:
        loop, site, rates = self.loop, Site.here(), self._rates_of(scheduler.optimizer)
        new = _Schedule(site, type(scheduler).__name__, rates, (rates.updates, loop.epochs))
        for inner in vars(scheduler).get("_schedulers", ()):
            if inner in self._schedules:
                self._schedules[inner].is_inner = True
        self._scheduled.append(rates)
        loop.has_schedulers = True
        earlier = [one for one in rates.schedules if one.site == site]
        self._schedules[scheduler], rates.schedules = new, [*rates.schedules[-7:], new]
        if not earlier or earlier[-1].born[0] == rates.updates:
            return
        length, batches = periods.length_of(scheduler), rates.plan and rates.plan.batches
        is_cut = bool(length and batches and length > 1.5 * max(batches, earlier[-1].steps))
        if (earlier[-1].steps <= 1 or is_cut) and loop.recurs("scheduler", site, times=2):
            loop.report(
                "rebuilt-scheduler",
                f"The {new.kind} is made anew at {site} while training goes on, so its schedule "
                "starts over each time. Make it once, before the loop.",
            )

    def _stepped(self, scheduler: Any, argument: Any = None, *_: Any) -> None:
        if (schedule := self._schedules.get(scheduler)) is None:
            return
        loop, rates = self.loop, schedule.rates
        before, schedule.last = schedule.last, (rates.updates, loop.updates, loop.backwards)
        schedule.steps += 1
        schedule.set_to = scheduler.optimizer.param_groups[0]["lr"]
        if before[0] == rates.updates and before[1] < loop.updates:
            self._stale(scheduler, schedule)
        is_extra = before == schedule.last and len(schedule.history) < 2 * _FOLLOWED_STEPS
        if schedule.steps > _FOLLOWED_STEPS and not is_extra:
            return
        schedule.history.append((site := Site.here(), rates.updates, loop.epochs))
        if argument is not None:
            self._argument(scheduler, schedule, site, argument)
        if argument is None or isinstance(scheduler, kinds.ReduceLROnPlateau):
            self._order(schedule)
            self._period(scheduler, schedule)

    def _stale(self, scheduler: Any, schedule: _Schedule) -> None:
        if not self._updating or (active := self._updating()) is None:
            return
        if any(one.steps for one in self._rates_of(active).schedules):
            return
        shares = set(map(id, weights_of(active))) & set(map(id, weights_of(scheduler.optimizer)))
        if shares and self.loop.recurs("stale", schedule.site, times=2):
            self.loop.report(
                "stale-scheduler",
                f"The {schedule.kind} from {schedule.site} sets the rate of an optimizer that is "
                f"not in use. The one from {self.loop.optimizers.get(active)}, which trains the "
                "weights, keeps its rate. Make the scheduler for that one.",
            )

    def _argument(self, scheduler: Any, schedule: _Schedule, site: Site, argument: Any) -> None:
        if not (isinstance(argument, Tensor) and not argument.is_cpu):
            is_tensor = isinstance(argument, Tensor)
            schedule.arguments.append(float(argument.detach() if is_tensor else argument))
        text, given = site.text().partition(".step(")[2], schedule.arguments
        rises, falls = words_in(text) & _HIGHER_IS_BETTER, words_in(text) & _LOWER_IS_BETTER
        if not isinstance(scheduler, kinds.ReduceLROnPlateau):
            # Fractions of an epoch rise, and come with each update.
            is_figure = len(given) > 1 and not (given[-1].is_integer() or given[-2].is_integer())
            is_rare = is_figure and schedule.history[-1][1] - schedule.history[-2][1] > 1
            if not (rises or falls or is_rare or (is_figure and given[-1] < given[-2])):
                return
            fault = "takes its argument for the epoch's number, and is given a metric. Give it none"
        elif len(given) > 2 and given[-3:] == [int(given[-1]) + n for n in (-2, -1, 0)]:
            fault = "is given the epoch's number, where it needs a validation metric"
        elif "-" not in text and bool(rises) != bool(falls):
            if (scheduler.mode == "max") == bool(rises):
                return
            fault = (
                f"has the mode {scheduler.mode!r}, and is given `{text.strip()[:-1]}`. It lowers "
                f"the rate while the model improves. Use `mode={'max' if rises else 'min'!r}`"
            )
        else:
            return
        self.loop.report("scheduler-argument", f"The {schedule.kind} at {site} {fault}.")

    def _order(self, schedule: _Schedule) -> None:
        if len(schedule.history) != 2 or schedule.kind == "ReduceLROnPlateau":
            return
        (first, updates, _), (second, later, _) = schedule.history
        if first == second and updates == 0 < later:
            self.loop.report(
                "scheduler-order",
                f"The {schedule.kind} is stepped at {first} before the optimizer's first update, "
                "so the first rate is skipped and the schedule runs a step ahead. Step it after "
                "the optimizer.",
                "warning",
            )

    def _period(self, scheduler: Any, schedule: _Schedule) -> None:
        loop, rates, history = self.loop, schedule.rates, schedule.history
        counts = [updates for _, updates, _ in history if updates > schedule.born[0]]
        site, plan, fault = history[-1][0], rates.plan, ""
        sites = [one for one, updates, _ in history if updates > schedule.born[0]]
        if len(counts) > 3 and counts[-1] == counts[-2]:
            other = sites[-2]
            if other != site and min(sites.count(site), sites.count(other)) > 1:
                fault = f"is also stepped at {other}, so it runs ahead. Keep one of the two."
        distinct = sorted(set(counts))
        if not fault and plan and not schedule.is_judged and len(distinct) > 1:
            gap = distinct[1] - distinct[0]
            per_epoch = (plan.batches or 0) / rates.accumulation
            is_epochs = history[-1][2] - history[-2][2] == 1 or abs(gap - per_epoch) < 1
            if gap > 1 and is_epochs:
                fault = periods.too_slow(scheduler, plan, rates.accumulation, loop.thorough)
            elif gap == 1 and len(distinct) > 2 and len({one[2] for one in history}) < 3:
                each = counts.count(distinct[1])
                if each == 1 or each == rates.accumulation:
                    fault = periods.too_fast(
                        scheduler, plan, rates.accumulation, each, loop.thorough
                    )
            schedule.is_judged = len(distinct) > 2
        if fault:
            message = f"At {site}, the {schedule.kind} from {schedule.site} {fault}"
            loop.report("scheduler-period", message)

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        loop, rates = self.loop, self._rates_of(optimizer)
        self._updating = weakref.ref(optimizer)
        rates.updates, rates.epochs = rates.updates + 1, loop.epochs
        if not rates.schedules:
            return
        if rates.plan is None:
            rates.plan = periods.plan_of(step.fetches[-1].run if step.fetches else None)
        if rates.updates <= 3:
            rates.accumulation = max(rates.accumulation, len(step.fetches))
        if not isinstance(rate := optimizer.param_groups[0].get("lr"), int | float):
            rates.has_changed = True
            return
        rates.first = rate if rates.first is None else rates.first
        rates.has_changed |= rate != rates.first
        schedule = rates.schedules[-1]
        set_to, schedule.set_to = schedule.set_to, None
        is_undone = set_to is not None and set_to != rate and not rates.has_changed
        if is_undone and loop.recurs("undone", schedule.site, times=2):
            loop.report(
                "ignored-rate",
                f"The {schedule.kind} from {schedule.site} sets the rate to {set_to:g}, but "
                f"something puts it back to {rate:g} before the update at {Site.here()}. Set the "
                "rate in one place.",
            )
        rates.peak = max(rates.peak, rate)
        rates.at_zero = rates.at_zero + 1 if rate <= 0 < rates.peak and set_to is not None else 0
        if rates.at_zero == 8:
            loop.report(
                "scheduler-period",
                f"The {schedule.kind} from {schedule.site} has brought the rate to zero, and the "
                f"updates at {Site.here()} go on to no effect. Give its length as that of the "
                "whole run, in the unit in which it is stepped.",
            )

    def conclude(self) -> list[Finding]:
        loop = self.loop
        for rates in self._scheduled:
            if rates.has_changed:
                continue
            schedule = rates.schedules[-1]
            updates, epochs = rates.updates - schedule.born[0], rates.epochs - schedule.born[1]
            is_late = all(one[1] == rates.updates for one in schedule.history)
            if not is_late or any(one.steps for one in rates.schedules[:-1]):
                continue
            if loop.has_ended:
                is_long = epochs >= 1 if loop.epochs else updates >= 8 and not schedule.steps
            else:
                per_epoch = (rates.plan and rates.plan.batches) or 50
                is_long = epochs >= 2 if loop.epochs else not loop.fetch and updates > 2 * per_epoch
            if is_long and not schedule.site.may_step_later("sched"):
                message = (
                    f"The {schedule.kind} from {schedule.site} was not stepped during {updates} "
                    "updates, so the rate never changes. Call its `step()` inside the loop."
                )
                return [Finding("idle-scheduler", "error", message)]
        return []
