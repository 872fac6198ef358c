"""The differentiable neural computer, and the algorithmic problems that exercise its memory."""

from glassrun._recipes.dnc.model import DNC

__all__ = ["DNC"]
