"""Where the original AReno kept its model registry."""
