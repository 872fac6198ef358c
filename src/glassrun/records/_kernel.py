"""The compiled kernel where it was built, and otherwise the same functions in plain Python."""

import os
from typing import TYPE_CHECKING

from glassrun._util.errors import log

if TYPE_CHECKING or os.environ.get("GLASSRUN_NO_KERNEL"):
    from glassrun.records import _fallback as kernel
else:
    try:
        from glassrun.records import _compiled as kernel
    except ImportError:
        from glassrun.records import _fallback as kernel

__all__ = ["COMPILED", "kernel"]
COMPILED = kernel.__name__.endswith("_compiled")
if not COMPILED:
    log.warning(
        "glassrun is running without its compiled kernel: records and event files give the same "
        "values, many times slower. To build it, install a C compiler and reinstall glassrun."
    )
