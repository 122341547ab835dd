"""Agents: running them contained, and recording exactly the tokens that they were given."""
