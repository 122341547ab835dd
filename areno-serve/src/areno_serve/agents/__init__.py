"""This package runs users' agents against the model, each in a process of its own."""
