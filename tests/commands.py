"""Driving the command line."""

import io
import json
from pathlib import Path

import torch
from click.testing import CliRunner
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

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


def saved_state(run):
    """Whole tensors, as torch's own reader puts them together."""
    file = io.BytesIO()
    dcp_to_torch_save(Path(run, "final/resume"), file)
    return torch.load(io.BytesIO(file.getvalue()))
