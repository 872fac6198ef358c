"""Probes: see any tensor of a running model, without rewiring the model to return it."""
