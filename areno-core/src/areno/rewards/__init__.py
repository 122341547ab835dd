"""Reward functions: naming them, calling them, and keeping their faults out of the run."""
