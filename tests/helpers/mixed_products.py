"""Importing this gives the CPU the `out_dtype` of `addmm` and `mm`, which only CUDA has."""

import torch


def add_product(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    # These are the conditions of torch 2.11's CUDA kernel.
    assert a.dtype == b.dtype and out.dtype == out_dtype and total.dtype in (a.dtype, out_dtype)
    return torch.addmm(total.float(), a.float(), b.float(), beta=beta, alpha=alpha, out=out)


def product(a, b, out_dtype):
    assert a.dtype == b.dtype and out_dtype == torch.float32
    return a.float() @ b.float()


LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("addmm.dtype_out", add_product, "CPU")
LIBRARY.impl("mm.dtype", product, "CPU")
