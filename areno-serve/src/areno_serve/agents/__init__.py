"""Runs users' agents against the model, each episode in a process of its own."""
