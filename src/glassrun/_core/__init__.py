"""What training and debugging share: a batch, a snapshot, a program and its journal."""
