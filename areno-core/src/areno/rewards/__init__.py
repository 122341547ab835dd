"""Reward functions: loading them, calling them in worker processes, and summing their scores."""
