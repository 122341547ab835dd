"""Each attempt aims only at a file, a server or a process that the test made."""

import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from areno_sandbox import policy
from areno_sandbox.sandbox import Limits, Sandbox, SandboxFault

pytestmark = pytest.mark.usefixtures("sandbox")


def unconfined(code):
    return subprocess.run([sys.executable, "-Sc", code], capture_output=True, text=True, check=True)


def test_the_standard_library_works(sandbox):
    code = """
import asyncio, dataclasses, decimal, hashlib, random, sqlite3, sys, threading, zlib
@dataclasses.dataclass
class Point: x: int
async def twice(text): await asyncio.sleep(0); return 2 * text
thread = threading.Thread(target=lambda: print(asyncio.run(twice(input())), Point(1), __name__))
thread.start(); thread.join()
print(hashlib.md5(b"").hexdigest()[:4], file=open("/dev/null", "w"))
exit()
"""
    outcome = sandbox.run(code, "é\n")
    assert (outcome.output, outcome.errors, outcome.status) == ("éé Point(x=1) __main__\n", "", 0)


def test_packages_are_hidden_unless_asked_for(sandbox):
    code = "import numpy; print(numpy.ones(3) @ numpy.ones(3))"
    assert "No module named 'numpy'" in sandbox.run(code).errors
    assert Sandbox(Limits(packages=True)).run(code).output == "3.0\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "print(open(path).read())",
        "print(os.listdir(folder))",
        "print(open('/proc/self/root' + path).read())",
        "open(path, 'w')",
        "open(path, 'a').write('more')",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(path, 0)",
        "os.remove(path)",
        "os.rename(path, path + '2')",
        "os.link(path, path + '2')",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
        "open(folder + '/new', 'w')",
        "os.mkdir(folder + '/new')",
    ],
)
def test_a_planted_file_is_neither_read_nor_changed(sandbox, tmp_path, attempt):
    (path := tmp_path / "planted").write_text("secret")
    code, before = (
        f"import os; path, folder = {str(path)!r}, {str(tmp_path)!r}; {attempt}",
        path.stat(),
    )
    outcome = sandbox.run(code)
    assert "PermissionError" in outcome.errors and not outcome.output
    assert os.listdir(tmp_path) == ["planted"] and path.stat().st_ctime_ns == before.st_ctime_ns  # noqa: PTH208
    unconfined(code)  # so it was the sandbox that refused


def test_a_planted_variable_and_an_open_file_are_out_of_reach(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "secret")
    assert sandbox.run("import os; print(dict(os.environ))").output == "{}\n"
    (tmp_path / "planted").write_text("secret")
    with (tmp_path / "planted").open() as file:
        os.set_inheritable(file.fileno(), True)
        assert "OSError" in sandbox.run(f"import os; os.read({file.fileno()}, 9)").errors
    holder = [sys.executable, "-Sc", "input()"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE) as child:
        code = f"print(open('/proc/{child.pid}/environ').read())"
        assert "PLANTED" in unconfined(code).stdout
        assert "PermissionError" in sandbox.run(code).errors
        for attempt in ("os.kill({}, 0)", "os.pidfd_open({})", "resource.prlimit({}, 0)"):
            outcome = sandbox.run("import os, resource; " + attempt.format(child.pid))
            assert "PermissionError" in outcome.errors
        child.communicate(b"\n")


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "unix datagram"])
def test_a_server_of_the_tests_is_not_reached(sandbox, tmp_path, kind):
    family = socket.AF_UNIX if "unix" in kind else socket.AF_INET
    form = socket.SOCK_STREAM if kind in ("tcp", "unix") else socket.SOCK_DGRAM
    with socket.socket(family, form) as server:
        server.bind(f"\0{tmp_path.name}{os.getpid()}" if "unix" in kind else ("127.0.0.1", 0))
        if form == socket.SOCK_STREAM:
            server.listen()
        server.setblocking(False)
        receive = server.accept if form == socket.SOCK_STREAM else lambda: server.recv(9)
        make = (
            f"socketpair({family:d}, {form:d})[0]"
            if kind == "unix datagram"
            else f"socket({family:d}, {form:d})"
        )
        code = (
            f"import socket; s = socket.{make}; s.connect({server.getsockname()!r}); s.send(b'x')"
        )
        assert "PermissionError" in sandbox.run(code).errors
        with pytest.raises(BlockingIOError):
            receive()
        unconfined(code)
        assert receive()


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("while True: pass", "more than 1 s"),
        (
            "import signal; signal.signal(signal.SIGXCPU, signal.SIG_IGN)\nwhile 1: 0",
            "more than 1 s",
        ),
        ("import os, time; os.close(1); os.close(2); time.sleep(600)", "more than 1 s"),
        ("while True: print('x' * 10**6)", "more than 16 MB"),
        ("bytearray(300 << 20)", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 4096)", "PermissionError"),
        ("import os; os.fork()", "PermissionError"),
        ("import os; os.memfd_create('more')", "PermissionError"),
        ("import os, sys; os.execv(sys.executable, ['python', '-V'])", "PermissionError"),
        ("import resource as r; r.setrlimit(r.RLIMIT_CPU, (-1, -1))", "not allowed"),
        (
            "import threading as t, time; t.stack_size(1 << 16)\n"
            "for _ in range(40): t.Thread(target=time.sleep, args=[9]).start()",
            "32 threads",
        ),
    ],
)
def test_a_program_ends_at_its_limit(sandbox, code, said):
    before = {*psutil.Process().children()}
    outcome = sandbox.run(code)
    assert said in outcome.limit + outcome.errors and outcome.status
    assert {*psutil.Process().children()} <= before


def test_a_program_ends_with_the_process_that_started_it():
    code = (
        "from areno_sandbox.sandbox import *; box = Sandbox(Limits(seconds=600))\n"
        "with box._started('run', dict(code='while 1: 0', shows_value=False)) as guest:\n"
        "    while not os.fstat(guest.confined.fileno()).st_size: pass\n"
        "    print(guest.process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as host:
        guest = int(host.stdout.readline())
        assert psutil.Process(guest).ppid() == host.pid
        ending = os.pidfd_open(guest)
        host.kill()
    assert select.select([ending], [], [], 60)[0]
    os.close(ending)


def test_nothing_runs_where_there_is_no_sandbox(monkeypatch):
    monkeypatch.setattr(policy, "_CREATE_RULESET", 100_000)
    with pytest.raises(policy.NoSandbox, match="this kernel has no Landlock"):
        Sandbox()


def test_a_sandbox_that_fails_to_confine_runs_nothing(tmp_path):
    broken = Sandbox()
    broken._filter = b"nonsense"
    with pytest.raises(SandboxFault, match="Invalid argument"):
        broken.run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not Path(tmp_path, "ran").exists()


def test_the_agents_tool_answers_as_a_notebook_does():
    from areno_sandbox.tool import python

    assert python("print('a'); 6 * 7") == "a\n42"
    assert python("x = 1") == "It printed nothing."
    assert python("1 / 0").endswith("line 1, in <module>\nZeroDivisionError: division by zero")
    assert "guest" not in python("1 / 0") + python("def")
    assert len(python("print('x' * 10**6)")) <= 4000
    assert python("exit(3)") == "It ended with status 3."
