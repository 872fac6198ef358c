"""The files that a sweep keeps beside its trials' runs."""

SWEEP_DATABASE, SWEEP_FLAGS = "sweep.db", "sweep.json"
TRIAL = "trial.json"  # Its outcome, for `compare`, which works without Optuna.
