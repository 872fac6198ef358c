"""Writes a model as one file that works without glassrun, and checks that it does."""

from glassrun._serving.export.checked import export

__all__ = ["export"]
