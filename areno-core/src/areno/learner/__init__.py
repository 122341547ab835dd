"""This package trains a model. It holds micro-batching, log-probs, losses and the optimizer."""
