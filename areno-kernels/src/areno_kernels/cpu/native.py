"""Loads the C++ library that suits this CPU, and calls its kernels with tensors."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch  # load torch first, so that the library uses its OpenMP pool and starts no second one
from torch import Tensor

_WORD = 8


class _Entry(ctypes.Structure):
    _fields_ = [("function", ctypes.c_void_p), ("format", ctypes.c_char_p)]


class _RecordingHook(threading.local):
    on_call: Callable[[bytes], None] | None = None


recording_hook = _RecordingHook()  # while a step is recorded, gets each kernel call on its thread


def built_targets() -> dict[str, Path]:
    """Returns the libraries that were built and that this CPU can run, fastest first."""
    runnable = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    names = [*runnable.get(torch.backends.cpu.get_cpu_capability(), []), "neon", "portable"]
    return {name: path for name in names for path in Path(__file__).parent.glob(f"_{name}.*so")}


class Library:
    """One loaded build of the C++ kernels, called as csrc/program.h describes."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.run.argtypes = ctypes.c_char_p, ctypes.c_int64
        self._entries: dict[str, tuple[int, struct.Struct]] = {}
        answer = ctypes.c_int64()
        self.run(self.pack("can_multiply_pairs", [ctypes.addressof(answer)]))
        self.multiplies_bf16 = bool(answer.value)

    def pack(self, name: str, arguments: Sequence[Tensor | float | None]) -> bytes:
        """Packs a call of the kernel `name` into a program for `run`.

        Tensors are passed as bare pointers, so the caller must have checked their dtype and layout.
        None is a null pointer.
        Arguments past the kernel's own are its `Tail`, and each is packed by its Python type.
        """
        if name not in self._entries:
            entry = _Entry.in_dll(self._library, f"areno_{name}")
            self._entries[name] = entry.function, struct.Struct(b"qq" + entry.format)
        function, layout = self._entries[name]
        values = [
            0 if a is None else a if isinstance(a, (int, float)) else a.data_ptr()
            for a in arguments
        ]
        words = function, 1 + len(values), torch.get_num_threads(), *values
        if not (tail := words[layout.size // _WORD :]):
            return layout.pack(*words)
        kinds = "".join("d" if isinstance(each, float) else "q" for each in tail)
        return struct.pack(layout.format + kinds, *words)

    def run(self, program: bytes) -> None:
        self._library.run(program, len(program) // _WORD)


def _load() -> tuple[Library | None, str]:
    # The advice names a folder because pip always rebuilds one. For an sdist, pip would reuse the
    # wheel in its cache.
    again = "run `pip install ./areno-kernels` in a clone of AReno"
    problem = f"The C++ kernels were not built: install g++ or clang, then {again}."
    for target, path in built_targets().items():
        try:
            loaded = Library(path)
            pairs = ", with bf16 dot products" if loaded.multiplies_bf16 else ""
            return loaded, f"C++ kernels for {target}{pairs}."
        except (OSError, AttributeError, ValueError) as error:
            problem = f"The C++ kernels did not load ({error}): {again}."
    return None, problem


library, summary = _load()


def call(name: str, *arguments: Tensor | float | None) -> None:
    """Runs the kernel `name`, and reports the call if this thread is recording a step."""
    assert library is not None
    library.run(program := library.pack(name, arguments))
    if recording_hook.on_call:
        recording_hook.on_call(program)
