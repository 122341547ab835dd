"""The inference engine: continuous batching over a paged KV cache, on the learner's weights."""
