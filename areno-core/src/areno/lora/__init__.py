"""LoRA adapters: attaching them to a model, and reading, saving and merging `peft`'s files."""
