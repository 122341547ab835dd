"""`areno eval`: scoring a model on every row of a dataset."""
