"""This package records agents' episodes, with the exact tokens that the model saw and sampled."""
