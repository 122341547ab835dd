"""This package loads and saves Hugging Face model folders."""
