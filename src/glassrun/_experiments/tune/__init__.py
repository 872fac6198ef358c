"""Searches ranges of hparams with Optuna. Each trial is an ordinary run."""

from glassrun._experiments.tune.search import tune

__all__ = ["tune"]
