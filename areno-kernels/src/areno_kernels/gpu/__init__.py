"""The Triton kernels for NVIDIA GPUs.

It also holds adapters to flash-attn and flash-linear-attention.
Offsets are 64-bit wherever a row's index is multiplied by a stride.
"""
