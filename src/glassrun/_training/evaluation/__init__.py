"""Losses, metrics, and scoring a model."""
