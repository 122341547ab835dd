"""This package holds the layers that models share. Activations are [tokens, ...] over a forest."""
