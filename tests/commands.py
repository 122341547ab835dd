"""Driving the command line."""

import json
from pathlib import Path

from click.testing import CliRunner

from areno.cli.main import main

GROUP_REWARD = """
def reward_fn(example, completions):
    return [sum(map(str.isdigit, text)) / 4 for text in completions]
"""


def areno(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def succeeds(line):
    result = areno(line)
    assert result.exit_code == 0, result.output
    return result.output


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
