"""Datasets: finding them, reading them as written, and recognising their layouts."""
