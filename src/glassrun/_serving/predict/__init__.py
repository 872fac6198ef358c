"""Runs a trained model over new input, as a stream."""

from glassrun._serving.predict.results import predict, predict_frame

__all__ = ["predict", "predict_frame"]
