"""Rollout: sampling completions or episodes, and scoring them."""
