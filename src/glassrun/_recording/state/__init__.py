"""The state of a script between two steps: finding it, copying it and putting it back."""
