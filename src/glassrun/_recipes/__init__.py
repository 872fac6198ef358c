"""The problems, models and hparams sets that ship. They use the public API only."""
