"""Probes: see any tensor of a running model, without rewiring the model to return it."""

from glassrun._parts.probes.capturing import capture
from glassrun._parts.probes.recording import probe
from glassrun._parts.probes.summaries import ProbeSummaries

__all__ = ["ProbeSummaries", "capture", "probe"]
