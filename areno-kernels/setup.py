"""Builds the C++ kernels once for each instruction set. `native.py` picks one at run time."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/areno_kernels/cpu/csrc")
# Without contraction, the compiler cannot round a loop's body and its remainder differently.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fvisibility=hidden", "-fwrapv"]

targets: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    targets |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma"]}
if os.environ.get("ARENO_BUILD_EXT") == "0":
    targets = {}

setup(
    ext_modules=[
        Extension(
            f"areno_kernels.cpu._{name}",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            py_limited_api=True,  # they are plain libraries, with no tie to a Python version
            optional=True,
        )
        for name, flags in targets.items()
    ],
    # pip builds in place, and what an earlier build left may be for another machine.
    options={"build_ext": {"force": True}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
