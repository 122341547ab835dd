"""A run's folder: its settings, logs and checkpoints."""
