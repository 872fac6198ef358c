"""The parts of a run, each usable alone in a hand-written loop."""
