"""A sandboxed process starts here: it confines itself for good, and then takes up its role."""

import _signal  # type: ignore[import-not-found]
import ctypes
import marshal
import os
import resource
import site
import sys

_PARENT_DEATH_SIGNAL, _DUMPABLE, _SECCOMP, _NO_NEW_PRIVILEGES = 1, 4, 22, 38  # prctl's options
_FILTER_MODE, _INSTRUCTION_BYTES, _RESTRICT_SELF = 2, 8, 446
_MOST_OPEN_FILES = 64


class _Filter(ctypes.Structure):
    _fields_ = [("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p)]


def main() -> None:
    with open(int(sys.argv.pop()), "rb") as orders:  # noqa: PTH123
        confinement, packages, role, task = marshal.load(orders)
    if role == "run":
        from .script import run as act
    else:
        from . import remote

        act = getattr(remote, role)
    sys.path[-1:] = packages  # in place of our own folder
    sys.dont_write_bytecode = True
    sys.set_int_max_str_digits(0)
    site.setquit()
    os.environ.clear()
    _confine(**confinement)
    act(**task)


def _confine(
    parent: int,
    ruleset: int,
    call_filter: bytes,
    seconds: int,
    memory_bytes: int,
    output_bytes: int,
    confined: int,
) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: int) -> None:
        if getattr(libc, name)(*map(ctypes.c_long, (*arguments, 0, 0, 0))) < 0:
            raise OSError(f"{name} {arguments[0]}: {os.strerror(ctypes.get_errno())}")

    call("prctl", _PARENT_DEATH_SIGNAL, _signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("Its parent has ended.")
    call("prctl", _DUMPABLE, 0)
    call("prctl", _NO_NEW_PRIVILEGES, 1)
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)  # Python would ignore it
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_FSIZE, (output_bytes, output_bytes))
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_OPEN_FILES, _MOST_OPEN_FILES))
    call("syscall", _RESTRICT_SELF, ruleset)
    os.close(ruleset)
    program = _Filter(len(call_filter) // _INSTRUCTION_BYTES, call_filter)
    call("prctl", _SECCOMP, _FILTER_MODE, ctypes.addressof(program))
    os.write(confined, b"1")
    os.close(confined)
