"""Datasets: finding and reading them, mapping their columns, and batching their examples."""
