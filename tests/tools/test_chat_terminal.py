"""`areno chat` at a real terminal has line editing, history and pasting."""

import os
import re
import subprocess
import sys
import termios

import pexpect
import pytest
from pexpect.fdpexpect import fdspawn

from helpers import tiny

# The real command, which also prints each prompt as the model gets it.
SHOWING_PROMPTS = """
import time
from areno.cli.main import main
from areno_tools import chat

streamed = chat._streamed

def shown(service, template, prompt, params):
    print(f"PROMPT {template.decode(prompt)!r} END", flush=True)
    time.sleep(0.5)
    return streamed(service, template, prompt, params)

chat._streamed = shown
main()
"""
UP, LEFT, ALT_ENTER, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x1b\r", "\x01", "\x03", "\x04"
PASTE_ON, PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"  # they ask the terminal to bracket pastes
DRAWING = re.escape(PASTE_ON) + r"\x1b\[(?!\?2004)"  # a prompt is ready


@pytest.fixture
def terminal(ckpt, tmp_path):
    (home := tmp_path / "home").mkdir()
    variables = {"HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-c", SHOWING_PROMPTS, "chat", "--ckpt", str(ckpt), "--max-new-tokens", "2"]
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    options = {"env": os.environ | variables, "cwd": home, "start_new_session": True}
    # pexpect's own spawn runs Python after a fork, which may deadlock beside other tests' threads.
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, *arguments], **streams, **options) as process:
        os.close(theirs)
        with fdspawn(ours, encoding="utf-8", timeout=180, use_poll=True) as child:
            child.process = process
            yield child, home
        process.kill()


def press(child, keys):
    child.expect(DRAWING)
    child.send(keys)


def messages_after(child, keys):
    """Returns the user's messages in the next prompt."""
    press(child, keys)
    return next_messages(child)


def next_messages(child):
    child.expect("PROMPT '(.*?)' END")
    turns = child.match[1].replace("\\n", "\n").split("<|turn|>user\n")[1:]
    return [turn.partition(tiny.SPECIALS[tiny.EOS])[0] for turn in turns]


def test_a_paste_is_one_message_and_lines_are_edited_and_recalled_without_a_file(terminal):
    child, home = terminal
    pasted = "secret 1\nsecret 2\nsecret 3"
    assert messages_after(child, "\x1b[200~secret 1\rsecret 2\rsecret 3\x1b[201~\r") == [pasted]
    assert messages_after(child, f"{UP}\r") == [pasted, pasted]
    press(child, "/clear\r")
    assert messages_after(child, f"bd{LEFT}c{CTRL_A}a\r") == ["abcd"]
    press(child, f"dropped{CTRL_C}")
    assert messages_after(child, f"one{ALT_ENTER}two\r") == ["abcd", "one\ntwo"]
    press(child, CTRL_D)
    child.expect(pexpect.EOF)
    assert child.process.wait(60) == 0
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"secret" in path.read_bytes()
    ]


def test_a_paste_during_a_reply_is_one_message_with_its_indent(terminal):
    child, _ = terminal
    assert messages_after(child, "go\r") == ["go"]
    assert child.before.rfind(PASTE_ON) > child.before.rfind(PASTE_OFF)
    assert not termios.tcgetattr(child)[3] & termios.ECHO
    child.send("\x1b[200~  if a:\r    b\x1b[201~\r")
    assert next_messages(child) == ["go", "  if a:\n    b"]
    press(child, CTRL_D)
    child.expect(pexpect.EOF)
    assert child.before.rfind(PASTE_ON) < child.before.rfind(PASTE_OFF)
