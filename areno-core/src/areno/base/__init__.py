"""This package holds what every layer needs: errors, settings, devices, files and signals."""
