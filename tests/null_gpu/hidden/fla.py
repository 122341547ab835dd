"""Hides flash-linear-attention, whose autotuner would compile and time hundreds of kernels."""

raise ModuleNotFoundError("No module named 'fla'", name="fla")
