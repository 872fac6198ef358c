"""Follows what a few weights' gradients hold, from the passes that fill them to the update.

It goes by their sizes, so it makes no difference by which call a script clears or changes them.
"""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from glassrun._recording.loop_checks.loop import Loop, Part, is_pytorchs, weights_of
from glassrun._recording.loop_checks.passes import SCALED, Backward
from glassrun._recording.loop_checks.readings import Readings
from glassrun._recording.source import Site
from glassrun._recording.watcher import Step
from glassrun._torch.nested import tensors_in
from glassrun._torch.private import loops

_MOST_KEPT = 1024


@dataclass(eq=False)
class Content:
    """What a gradient has taken in since it was cleared or applied."""

    passes: list[Backward] = field(default_factory=list)
    is_reached: bool = False  # If only by a gradient of zero
    is_applied: bool = False
    is_edited: bool = False  # By something that is neither a pass, a clip nor a scaler
    carried_into: Backward | None = None  # The pass that added to what had been applied
    clips: list[tuple[Site, int]] = field(default_factory=list)  # With the passes before each
    clipped_while_scaled: tuple[Site, float] | None = None  # With the limit
    unscaled_after: int | None = None  # How many passes


@dataclass(eq=False)
class Track:
    key: int
    made_at: Site  # Its optimizer
    was_updated: bool  # Or may have been, before it was followed
    size: float = 0.0
    content: Content = field(default_factory=Content)
    dropped: list[Backward] = field(default_factory=list)  # Cleared since its last update


@dataclass(eq=False)
class Update:
    site: Site
    optimizer: int
    made_at: Site
    weights: set[int]
    tracks: list[Track]
    needs_gradients: bool
    has_gradients: bool  # Any tensor at all, among the weights that are not tracked too
    scaler_unscales: bool
    last_pass: Backward | None
    idle_clip: Site | None = None  # One that had nothing to clip


class Ledger(Part):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.on_pass: list[Callable[[Backward], None]] = []  # Told at once
        self.on_update: list[Callable[[Update], None]] = []  # Told when the sizes have arrived
        self.readings = Readings(may_wait=loop.thorough)
        self.tracks: Any = WeakIdKeyDictionary()
        self.first_tracks: list[Track] = []  # They outlive their weights.
        self._begun = weakref.WeakSet[Optimizer]()
        self._stretch = 0
        self._last_pass: Backward | None = None
        self._idle_clip: Site | None = None
        self._in_backward = self._is_lost = False
        self._closure: tuple[weakref.ref[Tensor], int] | None = None  # A weight, and its version
        patches = loop.patches
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(GradScaler, "scale", self._scale)
        patches.wrap(GradScaler, "unscale_", self._unscale)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patches.wrap(nn.utils.clip_grad, name, self._clip)
            patches.replace(nn.utils, name, getattr(nn.utils.clip_grad, name))

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        # An optimizer that steps within the backward pass leaves nothing to follow.
        self._is_lost |= self._in_backward
        if optimizer not in self._begun:
            self._begun.add(optimizer)
            keys = set(map(id, weights_of(optimizer)))
            for track in self.first_tracks:
                track.was_updated |= track.key in keys
        if not self.loop.is_looking:
            return
        if has_closure and (weights := self._chosen(optimizer)):
            self._closure = weakref.ref(weights[0]), loops.version_of(weights[0])
        elif not has_closure:
            self._read(functools.partial(self._updating, self._update_of(optimizer)))

    def after_update(self, optimizer: Optimizer, step: Step) -> None:
        if not self.loop.is_looking:
            return
        update = self._update_of(optimizer) if self._closure else None
        tracks = [self.tracks[one] for one in self._chosen(optimizer) if one in self.tracks]

        def applied(sizes: dict[Track, float]) -> None:
            if update:  # What the closure left may have been cleared by the optimizer itself.
                self._updating(update, {k: size for k, size in sizes.items() if size})
            for track in tracks:
                track.size, track.dropped = sizes.get(track, 0), []
                track.content = Content(is_applied=bool(track.size))

        self._closure = None
        self._read(applied)

    def _chosen(self, optimizer: Optimizer) -> list[Tensor]:
        """The smallest weight of each part of the model. Sharded ones are managed elsewhere."""
        weights = [one for one in weights_of(optimizer) if one.requires_grad and _is_plain(one)]
        span = math.ceil(len(weights) / (24 if self.loop.thorough else 4)) or 1
        parts = (weights[start : start + span] for start in range(0, len(weights), span))
        return [min(reversed(part), key=Tensor.numel) for part in parts]

    def _follow(self) -> list[tuple[Tensor, Track]]:
        if self._stretch != self.loop.stretch:
            self._stretch, self._last_pass = self.loop.stretch, None
            self.tracks = WeakIdKeyDictionary()
        followed = {}
        for optimizer, site in self.loop.optimizers.items():
            for weight in self._chosen(optimizer):
                if (track := self.tracks.get(weight)) is None:
                    track = self.tracks[weight] = Track(id(weight), site, bool(self.loop.updates))
                    self.first_tracks += [track] if len(self.first_tracks) < 256 else []
                followed[track] = weight
        return [(weight, track) for track, weight in followed.items()]

    def _read(self, then: Callable[[dict[Track, float]], None]) -> None:
        if not self._is_lost:
            followed = self._follow()
            tracks = [track for _, track in followed]
            gradients = [weight.grad for weight, _ in followed]
            self.readings.take(gradients, lambda sizes: then(dict(zip(tracks, sizes, strict=True))))

    def _catch_up(self, sizes: dict[Track, float]) -> None:
        """Whatever has changed since the last reading was the script's own doing."""
        for track, size in sizes.items():
            if size != track.size and size:
                track.content.is_edited, track.content.is_applied = True, False
            elif size != track.size:
                if math.isfinite(track.size):
                    track.dropped = (track.dropped + track.content.passes)[-_MOST_KEPT:]
                track.content = Content()
            track.size = size

    def _backward(self, original: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        if self._in_backward:
            return original(tensors, *arguments, **options)
        loop = self.loop
        retains = bool(options.get("retain_graph") or any(arguments[1:3]))
        backward = loop.safely(self._begin_pass, tensors, retains)
        self._in_backward = True
        try:
            result = original(tensors, *arguments, **options)
        finally:
            self._in_backward = False
        if backward:
            loop.safely(self._read, functools.partial(self._passed, backward))
        return result

    def _begin_pass(self, tensors: Any, retains: bool) -> Backward | None:
        loop = self.loop
        loop.backwards += 1
        loop.pace()
        if not loop.is_looking:
            return None
        self._read(self._catch_up)
        source = loop.fetch.run if loop.fetch else None
        backward = Backward(Site.here(), loop.backwards, loop.updates, source, retains)
        backward.read(tensors_in(tensors), loop.held_weights())
        followed = self._follow()
        self.readings.take(
            [weight for weight, _ in followed[:3]],
            lambda sizes: setattr(backward, "weights_then", sum(sizes)),
        )
        if self._closure and (weight := self._closure[0]()) is not None:
            if (version := loops.version_of(weight)) != self._closure[1]:
                self._read(self._moved_within_step)
            self._closure = self._closure[0], version
        self._last_pass = backward
        for listener in self.on_pass:
            listener(backward)
        return backward

    def _moved_within_step(self, sizes: dict[Track, float]) -> None:
        for track, size in sizes.items():
            track.dropped = []
            if size:
                track.content = Content(is_applied=True, carried_into=track.content.carried_into)

    def _passed(self, backward: Backward, sizes: dict[Track, float]) -> None:
        for track, size in sizes.items():
            content = track.content
            content.is_reached |= track.key in backward.weights
            if size != track.size and size:
                if content.is_applied:
                    content.is_applied, content.carried_into = False, backward
                content.passes = [*content.passes[-_MOST_KEPT:], backward]
            track.size = size

    def _update_of(self, optimizer: Optimizer) -> Update:
        self._follow()
        weights = [one for one in weights_of(optimizer) if one.requires_grad]
        return Update(
            Site.here(),
            id(optimizer),
            self.loop.optimizers.get(optimizer, Site(())),
            set(map(id, weights)),
            [self.tracks[one] for one in self._chosen(optimizer) if one in self.tracks],
            is_pytorchs(optimizer),
            any(one.grad is not None for one in weights),
            hasattr(optimizer, "grad_scale"),
            self._last_pass,
        )

    def _updating(self, update: Update, sizes: dict[Track, float]) -> None:
        self._catch_up(sizes)
        update.idle_clip, self._idle_clip = self._idle_clip, None
        for track in update.tracks:
            for backward in track.content.passes:
                backward.users.add(update.optimizer)
        for listener in self.on_update if update.tracks else ():
            listener(update)

    def _scale(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaled is not outputs and not torch.compiler.is_compiling():
            nodes: list[Any] = [one.grad_fn for one in tensors_in(scaled) if one.grad_fn]
            for node in nodes:
                node.metadata[SCALED] = True
        return scaled

    def _unscale(self, original: Any, scaler: GradScaler, optimizer: Any) -> Any:
        if not (self.loop.is_looking and scaler.is_enabled()):
            return original(scaler, optimizer)
        self.loop.safely(self._read, self._catch_up)
        result = original(scaler, optimizer)
        self.loop.safely(self._unscaled, optimizer)
        return result

    def _unscaled(self, optimizer: Optimizer) -> None:
        keys = set(map(id, weights_of(optimizer)))

        def note(sizes: dict[Track, float]) -> None:
            for track in (one for one in sizes if one.key in keys):
                track.size, track.content.unscaled_after = sizes[track], len(track.content.passes)

        self._read(note)

    def _clip(self, original: Any, parameters: Any, *arguments: Any, **options: Any) -> Any:
        if not self.loop.is_looking:
            return original(parameters, *arguments, **options)
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.loop.safely(self._read, self._catch_up)
        norm = original(weights, *arguments, **options)
        limit = arguments[0] if arguments else options.get("max_norm", options.get("clip_value"))
        self.loop.safely(self._clipped, weights, limit)
        return norm

    def _clipped(self, weights: list[Tensor], limit: Any) -> None:
        site, keys = Site.here(), set(map(id, weights))
        has_gradients = any(one.grad is not None for one in weights)
        limit = float(limit) if isinstance(limit, int | float) else math.inf

        def note(sizes: dict[Track, float]) -> None:
            own = [track for track in sizes if track.key in keys]
            for track in own:
                track.size = sizes[track]
            if not 0 < limit < 1e4:  # It only measures the norm.
                return
            fresh = [c for one in own if (c := one.content).passes or c.is_edited or c.is_reached]
            for content in fresh:
                content.clips = [*content.clips[-8:], (site, len(content.passes))]
                if content.unscaled_after is None and any(p.is_scaled for p in content.passes):
                    content.clipped_while_scaled = site, limit
            if not fresh and (own or not has_gradients):
                self._idle_clip = site

        self._read(note)


def _is_plain(weight: Tensor) -> bool:
    is_sharded = loops.is_flattened(weight) or hasattr(weight, "ds_id")
    is_dense = type(weight) in (nn.Parameter, Tensor) and not (weight.is_meta or is_sharded)
    return is_dense and weight.is_leaf
