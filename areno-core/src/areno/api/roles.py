from areno.config import ModelRole

__all__ = ["ModelRole"]
