"""The jobs: training, evaluation, decoding, prediction, export and tuning."""
