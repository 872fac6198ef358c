"""Runs a trained model over new input, as a stream."""

from glassrun._pipeline.predict.results import predict

__all__ = ["predict"]
