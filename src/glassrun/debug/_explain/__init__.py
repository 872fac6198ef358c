"""Finds what made the loss leap, by experiment."""
