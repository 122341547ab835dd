"""A training run: preflight checks, the loop, evaluation, logging and resuming."""
