"""The engine generates by continuous batching over a paged cache, with the learner's weights."""
