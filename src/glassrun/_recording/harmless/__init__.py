"""Keeps a script that is only being questioned from changing anything.

This holds back the side effects of an honest script. It is no security boundary.
"""

from glassrun._recording.harmless.created import note_created
from glassrun._recording.harmless.holding import hold_back
from glassrun._recording.harmless.programs import refusals
from glassrun._recording.harmless.redirecting import real_files

__all__ = ["hold_back", "note_created", "real_files", "refusals"]
