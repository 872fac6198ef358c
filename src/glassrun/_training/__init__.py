"""A step, and the loop that takes steps."""
