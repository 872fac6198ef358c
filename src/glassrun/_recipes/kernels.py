"""oneDNN builds a kernel for each shape that it multiplies in bfloat16, and keeps 1,024 of them."""

import os


def keep_few_kernels() -> None:
    """For a model that has new shapes at every step, whose kernels would take gigabytes.

    oneDNN reads these limits once, when it is first used.
    """
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "64")
