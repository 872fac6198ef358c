"""Write and read TensorBoard's event files, with no TensorFlow and no torch.

with SummaryWriter("logs") as writer:
    writer.add_scalar("loss", 0.25, 100)
read_scalars("logs")["."]["loss"].values
"""

from glassrun.summary._compare import compare_runs
from glassrun.summary._read_events import Event, Histogram, read_events
from glassrun.summary._read_scalars import Scalars, Series, read_scalars
from glassrun.summary._writer import SummaryWriter

__all__ = [
    "Event",
    "Histogram",
    "Scalars",
    "Series",
    "SummaryWriter",
    "compare_runs",
    "read_events",
    "read_scalars",
]
