"""Builds the C++ kernels once for each instruction set. `native.py` picks one at run time."""

import os
import platform
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("src/areno_kernels/cpu/csrc")
# Without contraction, the compiler cannot round a loop's body and its remainder differently.
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fvisibility=hidden", "-fwrapv"]

targets: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    targets |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma"]}
elif platform.machine().lower() in ("aarch64", "arm64"):
    targets = {"neon": []}  # every 64-bit Arm processor has it
if os.environ.get("ARENO_BUILD_EXT") == "0":
    targets = {}


class BuildKernels(build_ext):
    """This command uses OpenMP where the compiler has it. Elsewhere, csrc/threads.cpp stands in."""

    def build_extensions(self) -> None:
        # On macOS, torch brings an OpenMP library of its own, and loading a second one aborts.
        if self.extensions and sys.platform != "darwin" and self._has_openmp():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def _has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
            options = {"extra_postargs": ["-fopenmp"]}
            try:
                objects = self.compiler.compile([str(source)], folder, **options)
                self.compiler.link_shared_object(objects, "probe.so", folder, **options)
            except CCompilerError:
                return False
        return True


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"areno_kernels.cpu._{name}",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            py_limited_api=True,  # they are plain libraries, with no tie to a Python version
            optional=True,
        )
        for name, flags in targets.items()
    ],
    # pip builds in place, and what an earlier build left may be for another machine.
    options={"build_ext": {"force": True}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
