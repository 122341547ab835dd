"""This package holds the fp32 C++ kernels.

They are batch-invariant: a row's result is bitwise the same in any batch.
"""
