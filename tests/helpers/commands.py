"""These helpers drive the command line, and read what a run wrote."""

import json
from fnmatch import fnmatch
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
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


def saved_state(run, pattern="*"):
    """Whole tensors, as torch's own reader puts them together."""
    reader = dcp.FileSystemReader(Path(run, "final/resume"))
    tensors = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        for name, stored in reader.read_metadata().state_dict_metadata.items()
        if fnmatch(name, pattern)
    }
    assert tensors, pattern
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors
