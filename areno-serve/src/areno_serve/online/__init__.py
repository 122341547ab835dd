"""This package serves a model and trains it on its own traffic."""
