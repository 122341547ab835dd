"""A loaded model: the SDK's `Trainer`, the driver on rank 0, and its workers."""
