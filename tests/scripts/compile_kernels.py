"""Compiles every Triton kernel for each chip, with no GPU, at real models' shapes.

Each model takes a decode step, a prefill and an update on the meta device, and whatever it would
launch is compiled as Triton would specialise it. Usage: compile_kernels.py CONFIGS [CHIP...]
"""

import ast
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import torch

from areno import ops
from areno.batch.forest import Forest, PageTable, merge
from areno.batch.tokens import Image, Marked
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.hardware.device import Placement, large_block
from areno.nn.cache import CacheSize, PagedCache, mixers
from areno.ops.quantized import QuantizedMatrix
from areno.plugins.registry import installed
from helpers.triton_sources import every_kernel

# The shared memory that one block may have, from NVIDIA's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # on sm_100
MOST_SPILLED = 256  # bytes a thread
ATTENTION = "areno_kernels.gpu.attention:", "areno_kernels.gpu.decode:"
META = torch.device("meta")


def exercise(config, dtype):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config, Path(folder, "config.json"))
        model = build_skeleton(Source(folder), placement=Placement(META, dtype, "native"))
    model.layers, model.vision = model.layers[:6], None  # each kind of layer is among them
    whole = any(getattr(mixer, "_whole_images", False) for mixer in mixers(model))
    image = [Marked(1, Image(0, {}, 4), offset, None) for offset in range(4)]
    for tokens in [[1] * 200] + [[1, *image]] * whole:
        hidden = model(merge([tokens])[0])
        ids, ones = hidden.new_zeros(len(tokens), dtype=torch.int64), hidden[:, 0].float().detach()
        scores = ops.head_logprobs(hidden, model.head_weight, model.config.logit_cap, ones, ids)
        (sum(scores).sum() + model.logits(hidden).sum()).backward()
    with torch.inference_mode():
        size = CacheSize({"tokens": 1 << 20, "window": 1 << 16, "states": 512}, 16)
        allocate = partial(large_block, device=META)
        cache = PagedCache(model, size, SimpleNamespace(device=META, allocate=allocate), dtype)
        for batch in (1, 512):
            ids = torch.zeros(batch, dtype=torch.int64, device=META)
            table = PageTable(ids, ids, ids, 16, 256, "native")
            logits = model.logits(model(Forest(ids, ids, (), table, ids, state_slots=ids), cache))
            ops.sample(logits, logits[:, 0], logits[:, 0])


def exercise_the_rest(dtype):
    """Launches the kernels whose code depends little on the model."""
    logits = torch.empty(8, 151936, device=META)
    for temperature in (None, logits[:, 0]):
        ops.top_mask(logits, logits[:, 0], temperature)
    for tokens, rank in ((64, 16), (4096, 64)):  # of Qwen3-8B's queries, keys and values
        x, y = (torch.empty(tokens, size, dtype=dtype, device=META) for size in (4096, 6144))
        spans = (0, 4096), (4096, 1024), (5120, 1024)
        terms = [
            ops.LowRankTerm(first, x.new_empty(rank, 4096), x.new_empty(width, rank), 2.0)
            for first, width in spans
        ]
        ops.add_low_rank(y, x, terms)
    # gpt-oss has sinks, and Gemma 2 a soft cap.
    forest, ids = merge([[1] * 200])[0], torch.zeros(8, dtype=torch.int64, device=META)
    for heads, kv_heads, dim, cap in ((64, 8, 64, None), (16, 8, 256, 50.0), (32, 16, 128, 50.0)):
        with META:
            q, k = (
                torch.empty(200, n, dim, dtype=dtype, requires_grad=True) for n in (heads, kv_heads)
            )
            extras = {"cap": cap, "sinks": None if cap else torch.empty(heads)}
        ops.attention(q, k, k, forest.visibility, 0.1, **extras).sum().backward()
        table = PageTable(ids, ids, ids, 16, 256, "native")
        ops.paged_attention(q[:8], k, k, table, 0.1, **extras)
    for (bits, block), tokens, experts in product([(4, 64), (8, 128)], (16, 8192), ([], [128])):
        with META:
            weight = QuantizedMatrix([*experts, 1536, 2048], bits, block, dtype)
            x = torch.empty(tokens, 2048, dtype=dtype, requires_grad=True)
            ends = torch.empty(experts, dtype=torch.int64)
        (ops.grouped_linear(x, weight, ends) if experts else ops.linear(x, weight)).sum().backward()
    for count in (1 << 12, 1 << 31):
        state = torch.empty(count, device=META)
        numbers = dict.fromkeys(("lr", "eps", "weight_decay", "grad_scale"), 0.1)
        for rounded in (None, state.to(dtype)):
            ops.adamw(state, state, state, state, rounded, step=1, betas=(0.9, 0.9), **numbers)


def launches(configs, dtype, chip):
    """Returns each distinct build, with its head size if it is an attention kernel's."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    from areno_kernels.gpu.table import KERNELS

    backend = triton.compiler.make_backend(GPUTarget("cuda", 80, 32))
    found, binders = {}, {}

    def note(kernel, grid, arguments, constants):
        assert max(grid[1:], default=0) < 1 << 16, f"{kernel}'s grid is too large"
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        bound, specialised, options = binders[kernel](*arguments, **constants)
        _, *source = kernel._pack_args(backend, constants, bound, specialised, options)
        name = f"{kernel.fn.__module__}:{kernel.__name__}"
        found[name, repr(source), repr(options), chip] = constants.get("DIM", 0)

    # flash-linear-attention compiles its own.
    ours = replace(KERNELS, ops={k: v for k, v in KERNELS.ops.items() if k != "delta_rule"})
    installed().register("kernels", "meta", lambda: ours, replace=True)
    with (
        patch("areno_kernels.gpu.launch.start", note),
        patch("areno_kernels.gpu.chips.chip_of", lambda _: chip),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        for config in configs:
            exercise(config, dtype)
        exercise_the_rest(dtype)
    return found


def build(job):
    """Returns a build's bytes of shared memory, columns of tensor memory and spilled bytes."""
    import triton
    from triton.backends.compiler import GPUTarget

    name, source, options, chip = job
    signature, constants, attributes = ast.literal_eval(source)
    kernel = triton.compiler.ASTSource(resolve_name(name), signature, constants, attributes)
    built = triton.compile(kernel, GPUTarget("cuda", chip, 32), ast.literal_eval(options))
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        (spilled,) = re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))
    return built.metadata.shared, built.metadata.tmem_size or 0, int(spilled)


def main(folder, *chips):
    import triton

    if not (configs := sorted(Path(folder).glob("*.json"))):
        print(f"Skipped: {folder} has no configs.")
        return 0
    jobs, most, most_spilled, faults = {}, defaultdict(int), defaultdict(int), 0
    for chip in map(int, chips or SHARED_KIB):
        jobs |= launches(configs, torch.bfloat16 if chip >= 80 else torch.float16, chip)
    assert chips or {name.replace(":", ".") for name, *_ in jobs} == every_kernel()
    unspilled = {job for job, dim in jobs.items() if job[0].startswith(ATTENTION) and dim <= 256}
    if 86 in {job[3] for job in jobs}:  # --dtype float32, which takes more of a small chip
        jobs |= dict.fromkeys(launches(configs, torch.float32, 86), 0)
    with ProcessPoolExecutor(min(8, os.cpu_count()), get_context("spawn")) as pool:
        for job, (shared, columns, spilled) in zip(jobs, pool.map(build, jobs), strict=True):
            name, source, options, chip = job
            most[chip] = max(most[chip], shared)
            is_too_large = shared > 1024 * SHARED_KIB[chip] or columns > TENSOR_MEMORY_COLUMNS
            most_spilled[chip] = max(most_spilled[chip], spilled)
            if is_too_large or spilled > (0 if job in unspilled else MOST_SPILLED):
                faults += 1
                print(
                    f"FAIL sm_{chip}: {name} takes {shared} bytes and {columns} columns, and "
                    f"spills {spilled} bytes: {ast.literal_eval(source)[1]} {options}"
                )
    kernels = f"{len(every_kernel())} kernels for {len(configs)} models"
    print(f"{len(jobs)} builds of {kernels}, on Triton {triton.__version__}")
    for chip, shared in most.items():
        print(
            f"sm_{chip}: at most {math.ceil(shared / 1024)} of {SHARED_KIB[chip]} KiB shared, and "
            f"{most_spilled[chip]} bytes spilled"
        )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
