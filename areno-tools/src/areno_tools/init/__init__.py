"""`areno init`: writing a first recipe for a model and a dataset."""
