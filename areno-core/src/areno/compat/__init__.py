"""This package implements the original AReno's names, for `areno.api` and `areno.models`."""
