"""Training: micro-batches, log-probs, losses and the optimizer."""
