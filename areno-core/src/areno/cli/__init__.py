"""This package implements the `areno` command."""
