"""Pickles of image tokens from the first release look for their classes in this module."""

from areno.batch.tokens import Image, Marked

__all__ = ["Image", "Marked"]
