"""Whether each update applies the gradients that were meant for it, once, and nothing else."""

import gc
import itertools
import math
from collections import Counter, deque

from glassrun._checks.report import Finding
from glassrun._recording.loop_checks.ledger import Ledger, Track, Update
from glassrun._recording.loop_checks.loop import Loop, Part
from glassrun._recording.loop_checks.passes import Backward
from glassrun._recording.source import Site, frameworks_trainer

_KEPT_GRAPHS = 5


class Gradients(Part):
    def __init__(self, loop: Loop, ledger: Ledger) -> None:
        super().__init__(loop)
        self._ledger = ledger
        self._recent = deque[Backward](maxlen=64)
        self._collections = 0
        self._longest = Counter[Site]()
        self._last: dict[int, Update] = {}
        self._empty: dict[int, Update] = {}
        self._mixed: dict[int, tuple[Backward, list[Backward]]] = {}
        self._losses: dict[int, tuple[Site, int]] = {}
        ledger.on_pass.append(self._kept_graphs)
        ledger.on_update.append(self._judge)

    def _judge(self, update: Update) -> None:
        fullest = max(update.tracks, key=lambda track: len(track.content.passes))
        is_edited = any(track.content.is_edited for track in update.tracks)
        self._carried(update)
        self._without_new_gradients(update, bool(fullest.content.passes or is_edited))
        self._mixed_up(update, fullest)
        if not is_edited:
            self._discarded(update, fullest)
            self._added_up(fullest.content.passes)

    def _carried(self, update: Update) -> None:
        passes = [one for track in update.tracks if (one := track.content.carried_into)]
        if passes and self.loop.recurs("carried", update.made_at):
            self.loop.report(
                "missing-zero-grad",
                f"The backward pass at {passes[0].site} adds to gradients that an earlier update "
                f"has already applied, so the update at {update.site} applies the sum of all past "
                f"gradients. Clear those of the optimizer from {update.made_at} before each "
                "backward pass, or after each update.",
            )

    def _without_new_gradients(self, update: Update, has_new: bool) -> None:
        loop, last, key = self.loop, update.last_pass, update.optimizer
        earlier = self._empty.pop(key, None)
        was_cleared = any(track.dropped for track in update.tracks)
        is_reached = any(track.content.is_reached for track in update.tracks)
        is_new = last is not None and last is not getattr(self._last.get(key), "last_pass", None)
        self._last = dict(list(self._last.items())[-8:]) | {key: update}
        if last and is_new and not was_cleared:  # The tracked weights may be the idle ones.
            is_reached |= update.has_gradients and bool(last.weights & update.weights)
        if has_new or is_reached or not update.needs_gradients:
            return
        self._empty[key] = update
        if any(track.content.is_applied for track in update.tracks) and not is_new:
            if loop.recurs("twice", update.site):
                loop.report(
                    "repeated-step",
                    f"The update at {update.site} applies gradients that the optimizer has "
                    "already applied: no backward pass came between. Update once for each pass.",
                )
            return
        # An optimizer may be idle while the passes serve another one.
        if not earlier or (earlier.last_pass and earlier.last_pass.users - {key}):
            return
        if not loop.recurs("empty", update.site, times=2):
            return
        if last and last.has_orphans and not last.weights & update.weights:
            loop.report(
                "stale-optimizer",
                f"The optimizer from {update.made_at} holds none of the weights that the backward "
                f"pass at {last.site} reaches, so the update at {update.site} trains nothing. "
                "Make the optimizer from the model that is trained, after any copy or replacement.",
            )
        elif last and was_cleared:
            loop.report(
                "discarded-gradients",
                f"The gradients from {last.site} are cleared before the update at {update.site} "
                "can apply them. The order is `zero_grad`, `backward`, `step`.",
            )
        else:
            cause = "no backward pass comes before it"
            if last:
                cause = f"the backward pass at {last.site} does not reach its weights"
            loop.report(
                "missing-backward",
                f"The update at {update.site} has no gradients to apply: {cause}. The order is "
                "`zero_grad`, `backward`, `step`, with a loss that is not detached from the model.",
            )

    def _mixed_up(self, update: Update, track: Track) -> None:
        """Tasks that share a trunk look alike, until each pass has served its own head."""
        own = {update.optimizer}
        if earlier := self._mixed.pop(update.optimizer, None):
            foreign, later = earlier
            if all(one.users == own for one in later) and self.loop.recurs("mixed", foreign.site):
                self.loop.report(
                    "mixed-gradients",
                    f"The backward pass at {foreign.site} is for another optimizer, but it also "
                    f"leaves gradients in the weights of the one from {update.made_at}, and the "
                    f"update at {update.site} applies them. Clear them before {later[0].site}.",
                )
        passes = track.content.passes
        for foreign in (one for one in passes if one.users - own):
            later = [one for one in passes if one.update > foreign.update]
            if later and all(one.site != foreign.site for one in later):
                self._mixed[update.optimizer] = foreign, later

    def _discarded(self, update: Update, track: Track) -> None:
        kept = track.content.passes
        sites = Counter(one.site for one in kept)
        lost = [
            one
            for one in track.dropped
            if kept
            and not (one.users or one.reaches_inputs or one.in_eval_mode)
            and one.weights_then == kept[0].weights_then
            and one.weights <= update.weights
            # An accumulation's remainder is often dropped, and a kept graph is only being measured.
            and (sites[one.site] == 1 or not (sites[one.site] or one.retains_graph))
        ]
        earlier = self._losses.pop(update.optimizer, None)
        if not lost:
            self.loop.forget("lost", update.optimizer)
            return
        pattern = self._losses[update.optimizer] = lost[-1].site, len(lost)
        times = 1 if len(lost) > 2 else 2
        if earlier == pattern and self.loop.recurs("lost", update.optimizer, times=times):
            self.loop.report(
                "discarded-gradients",
                f"Of {len(lost) + len(kept)} backward passes before the update at {update.site}, "
                f"{len(lost)} from {lost[-1].site} had their gradients cleared before any update "
                "applied them. Clear gradients only after an update, and update inside the loop.",
            )

    def _added_up(self, passes: list[Backward]) -> None:
        loop, count = self.loop, len(passes)
        numbers = {one.number: one for one in passes}
        for one in (one for one in passes if one.repeats in numbers):
            if loop.recurs("again", one.site):
                loop.report(
                    "repeated-backward",
                    f"The backward pass at {one.site} repeats a loss that the one at "
                    f"{numbers[one.repeats or 0].site} has already taken, so its gradient counts "
                    "twice. Take one pass over the sum of the losses.",
                )
        if count < 2 or len({(one.site, one.factor) for one in passes}) > 1:
            return
        site, factor = passes[0].site, passes[0].factor or 0
        self._longest[site] = max(self._longest[site], count)
        if count < self._longest[site]:  # The remainder of an epoch
            return
        # Hugging Face's Trainer leaves the dividing to many models, through no fault of the script.
        is_sum = factor == 1 and not frameworks_trainer("transformers")
        is_twice = math.isclose(factor, count**-2, rel_tol=1e-4)
        if (is_sum or is_twice) and loop.recurs("scale", site, count, times=2):
            how = f"is not divided by {count}" if is_sum else f"is divided by {count} twice"
            loop.report(
                "accumulation-scale",
                f"An update adds up {count} backward passes from {site}, and each mean loss {how}. "
                f"The gradient is {count} times too {'large' if is_sum else 'small'}, which "
                "changes the effect of the rate and of clipping. Divide the loss exactly once; "
                "Lightning, Accelerate and Hugging Face's Trainer do it for you.",
                "warning",
            )

    def _kept_graphs(self, backward: Backward) -> None:
        own = [one for one in self._recent if one.site == backward.site][-_KEPT_GRAPHS:]
        self._recent.append(backward)
        if len({one.update for one in own}) < _KEPT_GRAPHS or "kept-graphs" in self.loop.found:
            return
        sizes = [one.nodes for one in (*own, backward)]
        if backward.retains_graph and all(a < b for a, b in itertools.pairwise(sizes)):
            self.loop.report(
                "kept-graphs",
                f"The graph of the backward pass at {backward.site} grows with every step, since "
                "it holds those of the earlier ones. Detach what is carried from step to step, "
                "such as a recurrent state or a running loss, and drop `retain_graph`.",
            )
        elif _are_alive(own) and self._collections < 2:
            self._collections += 1
            gc.collect()
            if _are_alive(own):
                self.loop.report(
                    "kept-graphs",
                    f"The losses from {backward.site} are kept with their graphs, as by "
                    "`total += loss`, so memory grows with every step. Keep `loss.item()` or "
                    "`loss.detach()`.",
                    "warning",
                )

    def conclude(self) -> list[Finding]:
        """Weights whose gradients come and go, and that nothing moves."""
        loop, ledger = self.loop, self._ledger
        ledger.readings.deliver()
        idle = [one for one in ledger.first_tracks if not one.was_updated]
        if not idle:
            return []
        track = max(idle, key=lambda one: len(one.dropped) + len(one.content.passes))
        passes, site = track.dropped + track.content.passes, track.made_at
        is_long = len(track.dropped) >= 8 or loop.epochs >= 2 or loop.has_ended
        if len(passes) < 4 or not is_long or any(one.reaches_inputs for one in passes):
            return []
        if loop.updates:  # Its turn may come later, or a spare optimizer may never be meant to.
            is_whole = loop.has_ended and not loop.was_cut
            is_meant = not track.dropped or (not is_whole and site.may_step_later("optim"))
        else:
            is_by_hand = passes[0].weights_then != passes[-1].weights_then
            is_meant = is_by_hand or (loop.was_cut and len(track.dropped) < 8 and len(passes) < 256)
        message = (
            f"The optimizer from {site} never updates its weights, although {len(passes)} "
            f"backward passes from {passes[-1].site} gave them gradients. Call its `step()`."
        )
        return [] if is_meant else [Finding("missing-step", "error", message)]


def _are_alive(passes: list[Backward]) -> bool:
    tokens = {id(token) for one in passes if one.token and (token := one.token())}
    return len(tokens) == len(passes)
