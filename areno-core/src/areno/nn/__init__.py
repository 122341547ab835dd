"""The layers that models share. Activations are [tokens, ...] over a token forest."""
