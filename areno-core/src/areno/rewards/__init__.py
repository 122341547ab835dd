"""This package loads and calls reward functions, and keeps their failures from ending a run."""
