"""Loading and saving Hugging Face model folders."""
