"""Small helpers over PyTorch, and the one door to its private parts."""
