"""These helpers drive the command line, and read what a run wrote."""

import json
from fnmatch import fnmatch
from pathlib import Path

import torch
from click.testing import CliRunner
from safetensors import safe_open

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
    """Whole tensors, put together from the files without AReno's reader."""
    tensors = {}
    for path in Path(run, "final/resume").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name, place in json.loads(file.metadata()["pieces"]).items():
                if fnmatch(name, pattern):
                    piece = file.get_tensor(name)
                    blank = torch.nan if piece.is_floating_point() else 0
                    box = tensors.setdefault(name, piece.new_full(place["whole"], blank))
                    for dim, start in enumerate(place["offsets"]):
                        box = box.narrow(dim, start, piece.shape[dim])
                    box.copy_(piece)
    assert tensors, pattern
    return tensors
