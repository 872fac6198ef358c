"""The trainer. Start with `Trainer.iterate` in trainer.py, which is the loop."""
