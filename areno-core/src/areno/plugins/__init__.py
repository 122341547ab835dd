"""The hooks, the registry of installed plugins, and the loading of users' code."""
