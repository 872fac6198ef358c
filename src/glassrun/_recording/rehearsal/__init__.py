"""Takes a step of a script out of its turn and on any batch, by running its lines again."""
