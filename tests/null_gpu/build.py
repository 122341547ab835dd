"""Installs a CUDA build of torch in the work folder, and compiles the driver against it."""

import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Triton's wheel has crt/, which CUDA's own headers include and no other of torch's packages has.
HEADERS = "nvidia/cu13", "nvidia/cudnn", "nvidia/nccl", "triton/backends/nvidia"
# The headers of the narrow floats need CCCL, which none of them has. The driver needs no such type.
NO_NARROW_FLOATS = "-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-D__CUDA_FP8_H__"
NVIDIAS_FUNCTION = re.compile(r"(__cuda|cuda|cublas|cudnn|nccl|cu)[A-Z]\w+")


def install_torch(site: Path) -> None:
    requirements = HERE / "requirements.txt"
    version = re.search(r"torch==(\S+)", requirements.read_text())[1]
    if not (site / f"torch-{version}.dist-info").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"]
        subprocess.run([*pip, "--target", site, "--requirement", requirements], check=True)


def build_driver(site: Path, folder: Path) -> None:
    """Writes `folder`/libcuda.so.1, unless it is newer than torch and than its sources."""
    library, sources = folder / "libcuda.so.1", sorted((HERE / "driver").iterdir())
    newest = max(path.stat().st_mtime for path in (*sources, site / "torch", Path(__file__)))
    if library.exists() and library.stat().st_mtime > newest:
        return
    folder.mkdir(parents=True, exist_ok=True)
    compiler = ["g++", "-std=c++20", "-O1", "-fPIC", "-Wall", *NO_NARROW_FLOATS]
    compiler += [f"-isystem{site / each}/include" for each in HEADERS]
    written = [path for path in sources if path.suffix == ".cpp"]
    subprocess.run([*compiler, "-c", *written], cwd=folder, check=True)
    objects = [folder / f"{path.stem}.o" for path in written]
    (rest := folder / "rest.cpp").write_text(_other_functions(site, objects))
    link = ["-shared", f"-Wl,-soname,{library.name}", "-ldl", "-o", library]
    subprocess.run([*compiler, *objects, rest, *link], check=True)
    for alias in (folder / "libcuda.so", folder / "libnvidia-ml.so.1"):
        alias.unlink(missing_ok=True)
        alias.symlink_to(library.name)


def _other_functions(site: Path, objects: list[Path]) -> str:
    """Returns the source of each function that torch or Triton needs and `objects` lack."""
    no_ops = {*re.sub("#.*", "", (HERE / "driver/no_ops.txt").read_text()).split()}
    libraries = [site / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda")]
    needed = _symbols("--dynamic", "--undefined-only", site / "torch/lib/libtorch_python.so")
    needed |= _symbols("--dynamic", "--undefined-only", *libraries)
    needed |= {*re.findall(r"(\w+)\(", (site / "triton/backends/nvidia/driver.c").read_text())}
    unknown = {*filter(NVIDIAS_FUNCTION.fullmatch, needed)} - no_ops
    unknown -= _symbols("--defined-only", *objects)
    lines = ["int null_gpu_unknown_call(const char*);"]
    lines += [f"int {name}() {{ return 0; }}" for name in sorted(no_ops)]
    lines += [f"int {name}() {{ return null_gpu_unknown_call(__func__); }}" for name in unknown]
    return 'extern "C" {\n' + "\n".join(lines) + "\n}\n"


def _symbols(*arguments: str | Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--format=just-symbols", *arguments], text=True)
    return {symbol.partition("@")[0] for symbol in listing.split()}
