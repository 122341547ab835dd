"""Trackers for TensorBoard, Weights & Biases and Trackio."""
