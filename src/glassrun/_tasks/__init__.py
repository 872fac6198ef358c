"""What a kind of problem brings to a model: loss, metrics, input and settings."""
