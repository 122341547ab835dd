"""Layers that model families share. Every activation is `[tokens, ...]` over a forest."""
