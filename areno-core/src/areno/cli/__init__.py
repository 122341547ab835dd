"""The `areno` command."""
