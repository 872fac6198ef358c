"""Finds silent bugs in a training program, by experiments on it."""
