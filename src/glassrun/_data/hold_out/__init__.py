"""Which examples to hold out, so that a score on them is one that new data will repeat."""
