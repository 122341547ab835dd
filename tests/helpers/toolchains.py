"""These helpers build the C++ kernels with other compilers, and run an Arm build under qemu."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

KERNELS = Path(__file__).parents[2] / "areno-kernels"
ARM_ROOT = "/usr/aarch64-linux-gnu"
# Debian has no OpenMP library for clang's Arm target, so that build is like one on Apple silicon.
COMPILERS = {
    "clang": "clang++",
    "arm with gcc": "aarch64-linux-gnu-g++",
    "arm with clang": "clang++ --target=aarch64-linux-gnu",
}


def build(toolchain, folder):
    """Runs the package's own setup.py, and returns the libraries that it built, by target."""
    compiler, is_arm = COMPILERS[toolchain], toolchain.startswith("arm")
    needed = [compiler.split()[0], *["qemu-aarch64", COMPILERS["arm with gcc"]] * is_arm]
    if platform.machine() != "x86_64" or not all(map(shutil.which, needed)):
        pytest.skip(f"needs x86-64 Linux with {', '.join(needed)}: see `make toolchains`")
    leftovers = shutil.ignore_patterns("*.so", "build", "*.egg-info")
    source = shutil.copytree(KERNELS, folder / "kernels", ignore=leftovers)
    machine = "aarch64" if is_arm else "x86_64"
    setup = f"import platform; platform.machine = lambda: '{machine}'; import setup"
    variables = dict.fromkeys(("CC", "CXX"), compiler)
    variables |= dict.fromkeys(("LDSHARED", "LDCXXSHARED"), f"{compiler} -shared")
    command = [sys.executable, "-c", setup, "build_ext", "--inplace"]
    built = subprocess.run(
        command, cwd=source, env=os.environ | variables, capture_output=True, text=True
    )
    libraries = {path.name.split(".")[0][1:]: path for path in source.glob("src/**/_*.so")}
    assert len(libraries) == (1 if is_arm else 3), built.stderr[-4000:]
    return libraries


class EmulatedLibrary:
    """This stands in for `native.Library`, and sends each call to a library under qemu-user."""

    multiplies_bf16 = False

    def __init__(self, path):
        program, source = path.with_name("run_kernels"), Path(__file__).with_name("run_kernels.cpp")
        headers = f"-I{path.parent / 'csrc'}"
        subprocess.run([COMPILERS["arm with gcc"], headers, source, "-o", program], check=True)
        self._process = subprocess.Popen(
            ["qemu-aarch64", "-L", ARM_ROOT, program, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def pack(self, name, arguments):
        return name, [torch.get_num_threads(), *(0 if each is None else each for each in arguments)]

    def run(self, call):
        name, arguments = call
        storages = (each.untyped_storage() for each in arguments if torch.is_tensor(each))
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        request = [_block(f"areno_{name}\0".encode()), _number(len(sizes))]
        request += (_block(ctypes.string_at(address, size)) for address, size in sizes.items())
        request.append(_number(len(arguments)))
        for each in arguments:
            if torch.is_tensor(each):
                block = list(sizes).index(each.untyped_storage().data_ptr())
                request.append(struct.pack("qqd", block, each.storage_offset() * each.itemsize, 0))
            else:
                request.append(struct.pack("qqd", -1 - isinstance(each, float), int(each), each))
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()
        for address, size in sizes.items():
            reply = self._process.stdout.read(size)
            assert len(reply) == size, f"{name} ended the emulator"
            ctypes.memmove(address, reply, size)

    def close(self):
        self._process.communicate()


def _number(value):
    return struct.pack("q", value)


def _block(content):
    return _number(len(content)) + content
