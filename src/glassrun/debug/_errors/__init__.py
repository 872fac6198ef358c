"""Where a model is wrong: its answer on each example, its weak slices, and two models compared."""
