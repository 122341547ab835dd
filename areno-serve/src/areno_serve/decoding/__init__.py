"""Constrained decoding, and the text of tokens."""
