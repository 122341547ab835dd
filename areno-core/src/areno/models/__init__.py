"""The original AReno kept its model registry in this package."""
