"""These helpers compare a GPU kernel with core's reference op, run on the CPU in float64."""

import os
import random

import pytest
import torch

from areno.batch.forest import PageTable, merge
from helpers import mixed_products  # noqa: F401

pytest.importorskip("triton")

from areno_kernels.gpu import launch as launch
from areno_kernels.gpu.table import KERNELS

DEVICE = "cuda" if os.environ["TEST_DEVICE"] == "cuda" else "cpu"
# Of the largest value: a few roundings of each type. The interpreter cannot multiply in bf16.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 3e-3}
TOLERANCES |= {torch.bfloat16: 2.4e-2} if DEVICE == "cuda" else {}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def assert_near(actual, expected, dtype):
    scale = max(1.0, float(expected.detach().abs().max()))
    tolerance = TOLERANCES[dtype] * scale
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=0, atol=tolerance)


def agree(op, dtype, *arguments, fp32=(), constant=(), kernel=None, reference=None):
    """Outputs and gradients. Floats are given in `dtype`, but for the places in `fp32`."""
    results, direction = [], None
    for function in (reference or op.reference, kernel or KERNELS.ops[op.name]):
        inputs, leaves, is_ours = list(arguments), [], bool(results)
        for index, value in enumerate(arguments):
            if torch.is_tensor(value):
                if value.is_floating_point():
                    value = value.to(torch.float32 if index in fp32 else dtype)
                    value = value if is_ours else value.double()
                inputs[index] = value = value.detach().to(DEVICE if is_ours else "cpu")
                if value.is_floating_point() and index not in constant:
                    leaves.append(value.requires_grad_())
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        direction = direction or [torch.randn(each.shape).to(dtype) for each in outputs]
        grads = torch.autograd.grad(outputs, leaves, [*map(torch.Tensor.to, direction, outputs)])
        results.append([*outputs, *grads])
    for expected, actual in zip(*results, strict=True):
        assert_near(actual, expected, dtype)


def ragged_forest(seed, longest=70):
    rng = random.Random(seed)
    sequences = [rng.choices([0, 1], k=rng.randint(longest // 2, longest))]
    for _ in range(4):
        stem = rng.choice(sequences)[: rng.randint(0, longest)]
        sequences.append(stem + rng.choices([0, 1], k=rng.randint(1, longest // 2)))
    return merge(sequences)[0]


def paged(lengths, page_size, kv_heads, dim, dtype, **options):
    """A table over shuffled pages, and the stores, whose unwritten slots hold NaN."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 2)
    starts = torch.tensor([0, *counts[:-1]]).cumsum(0)
    stores = torch.full((2, len(pages) * page_size, kv_heads, dim), torch.nan, dtype=dtype)
    for start, length in zip(starts, lengths, strict=True):
        depths = torch.arange(length)
        slots = pages[start + depths // page_size] * page_size + depths % page_size
        stores[:, slots] = torch.randn(2, length, kv_heads, dim).to(dtype)
    lists = (each.to(DEVICE) for each in (torch.tensor(lengths), starts, pages))
    return PageTable(*lists, page_size, max(counts) + 1, **options), *stores.to(DEVICE)
