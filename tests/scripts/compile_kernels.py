"""This script compiles every Triton kernel for each chip, with no GPU, at real models' shapes.

Each model takes a decode step, a prefill and an update on the meta device, and whatever it would
launch is compiled as Triton would specialise it. Usage: compile_kernels.py FOLDER_OF_CONFIGS
"""

import ast
import math
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch

from areno import ops
from areno.base.device import Placement
from areno.base.plugins.registry import installed
from areno.batch.forest import Forest, PageTable, merge
from areno.batch.tokens import Image, Marked
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.source import Source
from areno.nn.cache import CacheSize, PagedCache, mixers
from helpers.triton_sources import every_kernel

# The shared memory that one block may have, from NVIDIA's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # on sm_100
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
        cache = PagedCache(model, size, model.placement)
        for batch in (1, 512):
            ids = torch.zeros(batch, dtype=torch.int64, device=META)
            table = PageTable(ids, ids, ids, 16, 256, "native")
            logits = model.logits(model(Forest(ids, ids, (), table, ids, state_slots=ids), cache))
            ops.sample(logits, logits[:, 0], logits[:, 0])
    for count in (1 << 12, 1 << 31):
        state = torch.empty(count, device=META)
        numbers = dict.fromkeys(("lr", "eps", "weight_decay", "grad_scale"), 0.1)
        for rounded in (None, state.to(dtype)):
            ops.adamw(state, state, state, state, rounded, step=1, betas=(0.9, 0.9), **numbers)


def launches(configs, dtype):
    """Each distinct specialisation, with the models that need it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    from areno_kernels.gpu.table import KERNELS

    backend = triton.compiler.make_backend(GPUTarget("cuda", 80, 32))
    found, binders = defaultdict(set), {}

    def note(kernel, grid, arguments, constants):
        assert max(grid[1:], default=0) < 1 << 16, f"{kernel}'s grid is too large"
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        bound, specialised, options = binders[kernel](*arguments, **constants)
        _, *source = kernel._pack_args(backend, constants, bound, specialised, options)
        name = f"{kernel.fn.__module__}:{kernel.__name__}"
        found[name, repr(source), repr(options)].add(config.stem)

    # flash-linear-attention compiles its own.
    ours = replace(KERNELS, ops={k: v for k, v in KERNELS.ops.items() if k != "delta_rule"})
    installed().register("kernels", "meta", lambda: ours, replace=True)
    with (
        patch("areno_kernels.gpu.launch.start", note),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
    ):
        for config in configs:
            exercise(config, dtype)
    return found


def build(job):
    import triton
    from triton.backends.compiler import GPUTarget

    (name, source, options), chip = job
    signature, constants, attributes = ast.literal_eval(source)
    kernel = triton.compiler.ASTSource(resolve_name(name), signature, constants, attributes)
    built = triton.compile(kernel, GPUTarget("cuda", chip, 32), ast.literal_eval(options))
    assert built.asm["cubin"]
    return built.metadata.shared, built.metadata.tmem_size or 0


def main(folder):
    if not (configs := sorted(Path(folder).glob("*.json"))):
        print(f"Skipped: {folder} has no configs.")
        return 0
    narrow, wide = launches(configs, torch.bfloat16), launches(configs, torch.float32)
    assert {name.replace(":", ".") for name, *_ in narrow} == every_kernel()
    jobs = [(key, chip) for key in narrow for chip in SHARED_KIB]
    # --dtype float32, where it could outgrow the smallest chip.
    jobs += [(key, 86) for key in wide if "num_stages" in key[2]]
    users, most, faults = narrow | wide, defaultdict(int), 0
    with ProcessPoolExecutor(min(8, os.cpu_count()), get_context("spawn")) as pool:
        for (key, chip), (shared, columns) in zip(jobs, pool.map(build, jobs), strict=True):
            most[chip] = max(most[chip], shared)
            if shared > 1024 * SHARED_KIB[chip] or columns > TENSOR_MEMORY_COLUMNS:
                faults += 1
                print(
                    f"FAIL sm_{chip}: {key[0]} of {sorted(users[key])} takes {shared} bytes and "
                    f"{columns} columns: {key[1]}"
                )
    print(f"{len(jobs)} builds of {len(every_kernel())} kernels for {len(configs)} models")
    for chip, shared in most.items():
        print(f"sm_{chip}: at most {math.ceil(shared / 1024)} of {SHARED_KIB[chip]} KiB shared")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
