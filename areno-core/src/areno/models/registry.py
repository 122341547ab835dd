from areno.compat.functions import load_model_weights, register_adapter, save_model_weights

__all__ = ["load_model_weights", "register_adapter", "save_model_weights"]
