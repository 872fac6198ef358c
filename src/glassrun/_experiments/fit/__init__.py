"""From a user's file to a trained run, in one call."""

from glassrun._experiments.fit.fitting import fit

__all__ = ["fit"]
