"""This package writes one self-contained HTML page that reports on one or more runs."""
