"""What the kernel lets a sandboxed program do: Landlock limits its files, and seccomp its calls."""

import ctypes
import errno
import mmap
import os
import site
import struct
import sys
import sysconfig
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from areno.plugin import ArenoError

# Landlock's system calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _PATH_BENEATH = 444, 445, 1
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 1 << 1, 1 << 2, 1 << 3
_EVERY_RIGHT = (1 << 13) - 1  # of Landlock's first version. seccomp refuses what later ones add
_SYSTEM_FILES = "/lib /lib64 /usr/lib /usr/lib64 /usr/share/zoneinfo /etc/ld.so.cache /dev/urandom"

# None of these reaches beyond the process, and the files that it has open.
_HARMLESS_CALLS = """
    read readv pread64 write writev lseek close dup dup2 dup3 getdents64 getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2
    brk mremap munmap mprotect futex set_robust_list rseq sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    pipe pipe2 poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getsockname sendto recvfrom
    getpid gettid getuid geteuid getgid getegid getrandom getrlimit uname exit exit_group
"""
_CLONE_THREAD, _MADV_DONTNEED, _SOCKET_TYPE, _SOCK_STREAM, _FIONBIO = 0x10000, 4, 0xF, 1, 0x5421
_RLIMIT_STACK = 3
# These copy a descriptor, or read and set its flags. Other commands can send signals.
_FCNTL_ON_OWN_FILES = (0, 1, 2, 3, 4, 1030)


class NoSandbox(ArenoError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"A model's code runs only in a sandbox, and {cause}. It needs Linux 5.13 or later "
            "with Landlock, and libseccomp. A Linux container or virtual machine will do."
        )


def package_folders() -> list[str]:
    return [*filter(os.path.isdir, site.getsitepackages())]


def file_rules(packages: list[str]) -> FileIO:
    """Returns a Landlock ruleset under which only Python and the `packages` can be read."""
    if sys.platform != "linux":
        raise NoSandbox("this system is not Linux")
    try:
        handled = struct.pack("Q", _EVERY_RIGHT)
        ruleset = FileIO(_system_call(_CREATE_RULESET, handled, len(handled), 0))
    except OSError as error:
        raise NoSandbox(f"this kernel has no Landlock ({error.strerror})") from None
    for path, rights in _visible(packages):
        if os.path.exists(path):  # noqa: PTH110 (Path raises)
            opened = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights if path.is_dir() else rights & ~_READ_FOLDER, opened)
            _system_call(_ADD_RULE, ruleset.fileno(), _PATH_BENEATH, rule, 0)
            os.close(opened)
    return ruleset


def _visible(packages: list[str]) -> Iterator[tuple[Path, int]]:
    library = Path(sysconfig.get_path("stdlib"))
    modules = [each for each in library.iterdir() if not each.name.endswith("-packages")]
    beside = library.parent.glob("*.so*")  # as in a conda environment
    for path in (*map(Path, _SYSTEM_FILES.split() + packages), *modules, *beside):
        yield path, _READ_FILE | _READ_FOLDER
    yield library, _READ_FOLDER
    yield Path(os.devnull), _READ_FILE | _WRITE_FILE


def _system_call(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def call_filter() -> bytes:
    """Returns a seccomp program that refuses every system call but those that it names."""
    try:
        from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NE, Arg, SyscallFilter
    except (ImportError, RuntimeError, OSError) as error:
        raise NoSandbox(f"libseccomp does not load ({error})") from None

    rules = SyscallFilter(ERRNO(errno.EPERM))
    for name in _HARMLESS_CALLS.split():
        rules.add_rule(ALLOW, name)
    for name, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets a file be truncated as it is opened for reading.
        rules.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_TRUNC, 0))
        rules.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_ACCMODE, os.O_WRONLY))
    for command in _FCNTL_ON_OWN_FILES:
        rules.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    rules.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    # Shared memory outlives its mapping, so the limit on the address space would not count it.
    rules.add_rule(ALLOW, "mmap", Arg(3, MASKED_EQ, mmap.MAP_SHARED, 0))
    rules.add_rule(ALLOW, "madvise", Arg(2, EQ, _MADV_DONTNEED))
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))  # to read its own limits
    # Contest programs often raise their stack's limit, which is granted and has no effect.
    rules.add_rule(ERRNO(0), "prlimit64", Arg(0, EQ, 0), Arg(2, NE, 0), Arg(1, EQ, _RLIMIT_STACK))
    # asyncio needs a pair of sockets. Those of a stream can reach only each other.
    rules.add_rule(ALLOW, "socketpair", Arg(1, MASKED_EQ, _SOCKET_TYPE, _SOCK_STREAM))
    rules.add_rule(ALLOW, "ioctl", Arg(1, EQ, _FIONBIO))
    rules.add_rule(ERRNO(errno.ENOSYS), "clone3")  # so that glibc starts its threads with clone
    with FileIO(os.memfd_create("filter"), "r+") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
