"""Several processes: starting them, agreeing, and sharing a model."""
