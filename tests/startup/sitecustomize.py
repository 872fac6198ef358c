"""Runs in each process that a test starts. Collecting among PyTorch's objects as it is imported,
and again at exit, would take a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
