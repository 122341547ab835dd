"""`areno env` and `areno check`, which describe and diagnose an install."""

import json
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import click

from areno.internal import available_bytes, hints, installed, plugin_reports
from areno.plugin import ArenoError


def env(as_json: bool) -> None:
    import torch

    packages = ["areno-core", *(plugin.distribution for plugin in installed().plugins)]
    versions = {name: metadata.version(name) for name in [*packages, "torch", "transformers"]}
    machine = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "available_memory_gb": round(available_bytes() / 1e9, 1),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
    }
    if as_json:
        click.echo(json.dumps(machine | {"packages": versions}, indent=2))
        return
    for name, value in (machine | versions).items():
        click.echo(f"{name}: {value or 'none'}")


def check() -> None:
    failed = False
    for level, text in _findings():
        click.echo(f"{level:<4}  {text}")
        failed |= level == "FAIL"
    sys.exit(failed)


def _findings() -> Iterator[tuple[str, str]]:
    try:
        import torch
        import transformers
    except Exception as error:
        yield "FAIL", f"Cannot import torch and transformers: {error}. Reinstall them."
        return
    yield "OK", f"torch {torch.__version__}, transformers {transformers.__version__}"
    yield "OK", f"{torch.get_num_threads()} threads, {available_bytes() / 1e9:.1f} GB available"
    for report in plugin_reports():
        yield from (("FAIL", f"{report['distribution']}: {error}") for error in report["errors"])
    for kind, noun, level, effect in (
        ("model_adapters", "model", "FAIL", "so no checkpoint can load"),
        ("algorithms", "algorithm", "WARN", "so only the SDK can train"),
    ):
        if names := installed().names(kind):
            yield "OK", f"{noun}s: {', '.join(names)}"
        else:
            offered = " or ".join(hints()[kind])
            yield level, f"No {noun} is installed, {effect}. Install {offered}."
    yield from _kernel_findings()
    yield from _gpu_findings()


def _gpu_findings() -> Iterator[tuple[str, str]]:
    import torch

    from areno.internal import device_warning, kernels_for, why_no_gpu

    if warning := device_warning("auto"):
        yield "WARN", warning
    if reason := why_no_gpu():
        yield from () if warning else [("OK", f"Computing on the CPU: {reason}.")]
        return
    yield "OK", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    try:
        kernels = kernels_for("cuda")
    except ArenoError:
        return  # reported with its plugin
    try:
        if kernels.try_launch:
            kernels.try_launch(torch.device("cuda"))
    except ArenoError as error:
        yield "FAIL", str(error)
    else:
        yield "OK" if kernels.ops else "WARN", kernels.summary


def _kernel_findings() -> Iterator[tuple[str, str]]:
    import torch

    from areno.internal import kernels_for, required_ops
    from areno.plugin import linear

    try:
        kernels = kernels_for("cpu")
    except ArenoError:
        return  # reported with its plugin
    if slow := [name for name in required_ops() if name not in kernels.ops]:
        yield (
            "WARN",
            f"{kernels.summary} These run on plain PyTorch, which is slower, takes more memory "
            f"and is not batch-invariant: {', '.join(slow)}.",
        )
        return
    x, weight = torch.randn(70, 50), torch.randn(30, 50)
    if torch.allclose(linear(x, weight), linear.reference(x, weight), atol=1e-4):
        yield "OK", kernels.summary
    else:
        yield "FAIL", f"{kernels.summary} Their matrix product is wrong: reinstall them."
