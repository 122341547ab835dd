"""`areno export`: Hugging Face folders, GGUF files, model cards and uploads to the hub."""
