"""This package samples a run's answers or episodes, and has them scored."""
