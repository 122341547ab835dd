"""Training: micro-batches of forests, log-probs, losses and the optimizer."""
