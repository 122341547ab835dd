"""`areno plugins new`, and the templates of a new plugin's package."""
