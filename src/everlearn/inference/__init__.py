"""From embeddings to predictions: task inference, calibration and evaluation."""
