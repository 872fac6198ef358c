"""Probes: see any tensor of a running model, without rewiring the model to return it."""

from glassrun._parts.probes.capturing import Capture, capture
from glassrun._parts.probes.recording import probe

__all__ = ["Capture", "capture", "probe"]
