"""This package holds the records of tokens, and the forest that batches them."""
