"""Finds the program in a reply, among its prose, its examples and their output."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from textwrap import dedent, indent

from areno.plugin import ArenoError
from areno_sandbox.suites import Calls, parsed

# A fence that is never closed runs to the end, as in a reply that was cut off.
_FENCED = re.compile(
    r"(?<![`\w])(```|~~~)[ \t]*([\w+#-]*+)[^\n`]*+\n(.*?)(?:^[ \t]*+\1|\1[ \t]*+$|\Z)", re.S | re.M
)
_PYTHON_TAGS = ("python", "python3", "py")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_DECLARATIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def script_in(reply: str) -> str:
    """Returns the last block that reads its input, or else the first."""
    blocks = _blocks_in(reply)
    return _program(blocks, _READS_INPUT) or blocks[0]


def module_in(reply: str, tests: Calls) -> str:
    """Returns the last block that defines what the tests call. Later ones only show its use."""
    blocks, names = _blocks_in(reply), "|".join(map(re.escape, tests.names))
    definition = re.compile(rf"^(?:(?:def|class)\s+(?:{names})\b|(?:{names})\s*=)", re.MULTILINE)
    if program := _program(blocks, definition, tests.preamble):
        return program
    if not tests.preamble:
        return blocks[0]
    # It continues the prompt's function. A bare reply has lost the indent of its first line.
    before, _, after = reply.partition("```")
    is_fenced = "```" in after or after.startswith(_PYTHON_TAGS) or not before
    body = indent(blocks[0], "    ") if is_fenced else f"    {before}"
    return f"{tests.preamble.rstrip()}\n{body}"


def _blocks_in(reply: str) -> list[str]:
    """Returns the blocks that are marked as Python or not marked, or else the reply."""
    fenced = ((tag.lower(), code) for _, tag, code in _FENCED.findall(reply) if code.strip())
    blocks = [dedent(code) for tag, code in fenced if tag in ("", *_PYTHON_TAGS)]
    return blocks or [reply.partition("```")[0]]


def _program(blocks: list[str], sign: re.Pattern[str], preamble: str = "") -> str:
    """Returns the last block that has the `sign`, after what the earlier ones import and define."""
    last = max((index for index, code in enumerate(blocks) if sign.search(code)), default=None)
    if last is None:
        return ""
    code = "\n".join([preamble, *_declarations(blocks[:last]), blocks[last]])
    return "\n".join([*_FUTURE_IMPORT.findall(code), _FUTURE_IMPORT.sub("", code)]).lstrip("\n")


def _declarations(blocks: list[str]) -> Iterator[str]:
    for code in blocks:
        with suppress(ArenoError, RecursionError):
            own = (each for each in parsed(code, "").body if isinstance(each, _DECLARATIONS))
            yield from map(ast.unparse, own)
