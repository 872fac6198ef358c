"""Takes a recorded script to any of its steps, with its own loop."""
