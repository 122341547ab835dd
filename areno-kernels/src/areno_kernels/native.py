"""Loads the C++ library that suits this CPU, and calls it with tensors."""

import ctypes
from pathlib import Path

import torch  # first: the library must find torch's OpenMP pool, and not start a second one
from torch import Tensor

_TYPES = {"i": ctypes.c_int64, "f": ctypes.c_float, "d": ctypes.c_double, "p": ctypes.c_void_p}
# Each function's arguments after the thread count, as in csrc/.
_SIGNATURES = {
    "gemm": "iii pii pii pi",
    "attention": "ippp iii ip f ppp pp",
    "attention_backward": "ippp iii ip f ppp ppp ii ppp",
    "delta_rule": "iiiii ppppp pp",
    "delta_rule_backward": "iiiii pppppp p pppppp",
    "rms_norm": "iif ppp",
    "rms_norm_backward": "iif ppppp",
    "rope": "iiif pppp",
    "swiglu": "ii pp",
    "swiglu_backward": "ii ppp",
    "sample": "ii ppppp",
    "token_logprobs": "ii pppp",
    "token_logprobs_backward": "ii pppp",
    "adamw": "i pppp i ddddd f",
}


def built_targets() -> dict[str, Path]:
    """The libraries that were built and that this CPU can run, fastest first."""
    runnable = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    names = [*runnable.get(torch.backends.cpu.get_cpu_capability(), []), "portable"]
    return {name: path for name in names for path in Path(__file__).parent.glob(f"_{name}.*so")}


class Library:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        for name, signature in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes = [_TYPES[code] for code in "i" + signature.replace(" ", "")]
            function.restype = None

    def __call__(self, name: str, *arguments: Tensor | float) -> None:
        """Tensors go as pointers, so the caller has seen to their dtype and layout."""
        values = [a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments]
        getattr(self._library, name)(torch.get_num_threads(), *values)


def _load() -> tuple[Library | None, str]:
    problem = "The C++ kernels were not built: install g++, then reinstall areno-kernels."
    for target, path in built_targets().items():
        try:
            return Library(path), f"C++ kernels for {target}."
        except (OSError, AttributeError) as error:
            problem = f"The C++ kernels did not load ({error}): reinstall areno-kernels."
    return None, problem


library, summary = _load()


def call(name: str, *arguments: Tensor | float) -> None:
    assert library is not None
    library(name, *arguments)
