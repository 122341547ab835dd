"""Serving several LoRA adapters on one base."""
