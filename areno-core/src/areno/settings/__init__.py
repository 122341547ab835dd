"""A run's settings. Each field is a flag, a recipe key and a variable."""
