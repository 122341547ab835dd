from areno.base.config import ModelRole

__all__ = ["ModelRole"]
