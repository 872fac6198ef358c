"""Clipping, loss scaling and autocast, each of which has one right place in a step."""

from typing import Any

from torch.amp import GradScaler

from glassrun._recording.loop_checks.ledger import Content, Ledger, Update
from glassrun._recording.loop_checks.loop import Loop, Part
from glassrun._recording.source import Site

_PLAIN_LIMIT = 128  # A higher one may have been multiplied by the scale.


class Precision(Part):
    def __init__(self, loop: Loop, ledger: Ledger) -> None:
        super().__init__(loop)
        self._scalers: dict[Site, tuple[int, int]] = {}
        ledger.on_update.append(self._judge)
        loop.after(GradScaler, "__init__", self._built)

    def _built(self, scaler: GradScaler, *_: Any) -> None:
        loop = self.loop
        if not scaler.is_enabled() or "mixed-precision" in loop.found:
            return
        site = Site.here()
        lineage, updates = self._scalers.get(site, (None, 0))
        self._scalers[site] = loop.lineage, loop.updates
        # The lineage of the next fold is known only at its first update.
        if lineage == loop.lineage and updates < loop.updates and loop.recurs(site, times=2):
            loop.report(
                "mixed-precision",
                f"A new GradScaler is made again and again at {site}, so it forgets the scale "
                "that it had found, and skips updates anew. Make one before the loop.",
            )

    def _judge(self, update: Update) -> None:
        contents = [track.content for track in update.tracks]
        content = max(contents, key=lambda one: (len(one.passes), len(one.clips)))
        if content.passes:
            self._clipping(update, content, any(one.clips for one in contents))
            self._autocast(update, content)
            if not content.is_edited:
                self._scaling(update, content)

    def _clipping(self, update: Update, content: Content, is_clipped: bool) -> None:
        loop, passes = self.loop, content.passes
        early = [(site, n) for site, n in content.clips if 0 < n < len(passes)]
        if update.idle_clip and not is_clipped and loop.recurs("idle", update.idle_clip):
            loop.report(
                "misplaced-clipping",
                f"The clipping at {update.idle_clip} finds no fresh gradients, so the update at "
                f"{update.site} is not clipped. Clip after `backward` and before `step`, and give "
                "it the trained weights: `model.parameters()` can be read only once.",
            )
        is_early = early and passes[early[0][1] - 1].site == passes[-1].site
        if is_early and loop.recurs("early", early[0][0], times=2):
            loop.report(
                "misplaced-clipping",
                f"The clipping at {early[0][0]} comes while gradients are still being "
                "accumulated, so the earlier batches are shrunk several times. Clip once, just "
                f"before the update at {update.site}.",
                "warning",
            )

    def _scaling(self, update: Update, content: Content) -> None:
        passes, unscaled = content.passes, content.unscaled_after
        scaled = [one for one in passes if one.is_scaled]
        is_unscaled = unscaled is not None or update.scaler_unscales
        if content.clipped_while_scaled and content.clipped_while_scaled[1] < _PLAIN_LIMIT:
            message = (
                f"The clipping at {content.clipped_while_scaled[0]} is of gradients that are still "
                "multiplied by the scaler's factor, so next to nothing is left of them. Call "
                "`scaler.unscale_(optimizer)` first."
            )
        elif scaled and not is_unscaled:
            message = (
                f"The update at {update.site} applies gradients that are still multiplied by the "
                "scaler's factor. Use `scaler.step(optimizer)` and then `scaler.update()`."
            )
        elif is_unscaled and len(scaled) < len(passes[:unscaled]):
            plain = next(one for one in passes if not one.is_scaled)
            message = (
                f"The loss at {plain.site} is not scaled, but its gradients are divided by the "
                "scaler's factor, so it has next to no effect. Use `scaler.scale(loss).backward()`."
            )
        elif unscaled is not None and any(one.is_scaled for one in passes[unscaled:]):
            message = (
                f"The backward pass at {passes[-1].site} adds scaled gradients to some that have "
                "been unscaled. Unscale once, after the last pass before an update."
            )
        else:
            return
        if self.loop.recurs("scaled", update.site, times=2):
            self.loop.report("scaled-gradients", message)

    def _autocast(self, update: Update, content: Content) -> None:
        loop, last = self.loop, content.passes[-1]
        is_scaled = last.is_scaled or content.is_edited or content.unscaled_after is not None
        if last.has_stale_casts and loop.recurs("casts", last.site, times=2):
            loop.report(
                "mixed-precision",
                f"`autocast` stays open across the update at {update.site}, so the model keeps "
                "using its cached copies of the old weights. Open it for each forward pass alone.",
            )
        elif last.has_float16 and not is_scaled and loop.recurs("float16", last.site):
            loop.report(
                "mixed-precision",
                f"The backward pass at {last.site} runs in float16 with no loss scaling, so small "
                "gradients become zero. Use a `GradScaler`, or bfloat16.",
                "warning",
            )
