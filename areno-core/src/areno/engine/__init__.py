"""Generation: continuous batching over a paged cache, reading the learner's weights."""
