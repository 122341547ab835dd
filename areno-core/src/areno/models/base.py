from areno.nn.adapter import ModelAdapter

__all__ = ["ModelAdapter"]
