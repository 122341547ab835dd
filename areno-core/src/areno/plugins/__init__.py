"""This package finds plugins and users' code, and loads them by name."""
