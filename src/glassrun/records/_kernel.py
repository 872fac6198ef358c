"""The compiled kernel where it was built, and otherwise the same functions in plain Python."""

import importlib
import os
from typing import TYPE_CHECKING

from glassrun._base.errors import log

COMPILED = not os.environ.get("GLASSRUN_NO_KERNEL")
if TYPE_CHECKING:
    from glassrun.records import _fallback as kernel
else:
    try:
        kernel = importlib.import_module(f"{__package__}._{'compiled' if COMPILED else 'fallback'}")
    except ImportError:
        COMPILED = False

if not COMPILED:
    log.warning(
        "glassrun is running without its compiled kernel: records and event files give the same "
        "values, many times slower. To build it, install a C compiler and reinstall glassrun."
    )
