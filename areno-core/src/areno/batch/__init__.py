"""This package holds the records of token sequences, and the forest that batches them."""
