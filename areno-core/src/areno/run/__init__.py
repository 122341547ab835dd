"""This package holds what algorithms share: settings, data, rewards, evaluation and saving."""
