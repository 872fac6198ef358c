"""Several processes: starting them, agreeing, and sharing a model."""

from typing import Literal

Parallel = Literal["ddp", "fsdp"]
