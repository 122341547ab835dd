"""The report on one or more runs: a summary, and a self-contained HTML page."""
