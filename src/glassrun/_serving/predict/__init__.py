"""Runs a trained model over new input, as a stream."""

from glassrun._serving.predict.results import predict

__all__ = ["predict"]
