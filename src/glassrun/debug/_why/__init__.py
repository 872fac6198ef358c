"""The training examples that taught an answer."""
