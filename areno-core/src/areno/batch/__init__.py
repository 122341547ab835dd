"""Token sequences, and the forest that batches them."""
