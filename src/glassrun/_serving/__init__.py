"""Using a trained model: predicting, exporting and serving."""
