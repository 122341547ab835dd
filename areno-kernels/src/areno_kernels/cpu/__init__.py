"""The C++ kernels, for fp32 activations and fp32 or bf16 matrices.

They are batch-invariant: a row's result is bitwise the same in any batch.
"""
