"""Names what a script loses when it resumes by its own means.

Readings are taken as the script writes a checkpoint and at the step after it, and the first steps
after a resume are compared with those. Other steps pay nothing.
"""

from glassrun._recording.resuming.listener import Resumes

__all__ = ["Resumes"]
