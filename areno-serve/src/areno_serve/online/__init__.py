"""Online RL: serves a model, and trains it on its clients' episodes."""
