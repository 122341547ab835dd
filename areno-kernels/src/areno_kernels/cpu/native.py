"""Loads the C++ library that suits this CPU, and calls it with tensors."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch  # first: the library must find torch's OpenMP pool, and not start a second one
from torch import Tensor

_WORD = 8


class _Entry(ctypes.Structure):
    _fields_ = [("function", ctypes.c_void_p), ("format", ctypes.c_char_p)]


class _Listener(threading.local):
    hear: Callable[[bytes], None] | None = None


listener = _Listener()  # told of each call on its thread, while a step is being recorded


def built_targets() -> dict[str, Path]:
    """The libraries that were built and that this CPU can run, fastest first."""
    runnable = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    names = [*runnable.get(torch.backends.cpu.get_cpu_capability(), []), "portable"]
    return {name: path for name in names for path in Path(__file__).parent.glob(f"_{name}.*so")}


class Library:
    """See csrc/program.h."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.run.argtypes = ctypes.c_char_p, ctypes.c_int64
        self._entries: dict[str, tuple[int, struct.Struct]] = {}

    def pack(self, name: str, arguments: Sequence[Tensor | float]) -> bytes:
        """Tensors go as pointers, so the caller has seen to their dtype and layout."""
        if name not in self._entries:
            entry = _Entry.in_dll(self._library, f"areno_{name}")
            self._entries[name] = entry.function, struct.Struct(b"qq" + entry.format)
        function, layout = self._entries[name]
        values = [a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments]
        return layout.pack(function, 1 + len(values), torch.get_num_threads(), *values)

    def run(self, program: bytes) -> None:
        self._library.run(program, len(program) // _WORD)


def _load() -> tuple[Library | None, str]:
    # pip builds a folder anew each time. Of an sdist, it would reuse the wheel in its cache.
    again = "run `pip install ./areno-kernels` in a clone of AReno"
    problem = f"The C++ kernels were not built: install g++, then {again}."
    for target, path in built_targets().items():
        try:
            return Library(path), f"C++ kernels for {target}."
        except (OSError, AttributeError) as error:
            problem = f"The C++ kernels did not load ({error}): {again}."
    return None, problem


library, summary = _load()


def call(name: str, *arguments: Tensor | float) -> None:
    assert library is not None
    library.run(program := library.pack(name, arguments))
    if listener.hear:
        listener.hear(program)
