"""Layouts in which one row of a file is not one example."""
