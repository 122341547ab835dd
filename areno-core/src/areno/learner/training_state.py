"""Saves and loads the optimizers' state and the trained roles besides the actor.

Each rank writes its own pieces of whole tensors, so any other parallel layout can read them back.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from areno.base.errors import ArenoError
from areno.distributed.group import Group
from areno.learner.learner import Learner
from areno.learner.optimizer import LossScale
from areno.learner.pieces import Piece, fill
from areno.learner.state_files import stored_pieces, write_pieces
from areno.nn.sharding import parameter_shards
from areno.nn.weight_sharding import held_rows
from areno.plugins.registry import installed

_FACTS_FILE = "roles.json"
# This builds a role's model without weights, as one rank of a tensor-parallel group has it.
Skeleton = Callable[[str, Group], nn.Module]


def save_state(learners: Mapping[str, Learner], process_group: Group, folder: Path) -> None:
    pieces = _pieces(learners, lambda _, parameter: parameter.dtype != torch.float32)
    write_pieces(pieces, process_group, folder)
    facts: dict[str, dict[str, Any]] = {
        role: {"updates": learner.optimizer.steps, "max_tokens": learner.limits.max_tokens}
        for role, learner in learners.items()
    }
    for role, learner in learners.items():
        if scale := learner.optimizer.loss_scale:
            facts[role]["loss_scale"] = asdict(scale)
    if not process_group.rank:
        (folder / _FACTS_FILE).write_text(json.dumps(facts, indent=2))


def load_state(
    learners: Mapping[str, Learner], process_group: Group, folder: Path, skeleton: Skeleton
) -> None:
    for learner in learners.values():
        learner.optimizer.forget_state()

    def read(name: str, piece: Piece) -> None:
        if not fill(piece, stored.get(name, ())):
            raise ArenoError(
                f"{folder} does not fit these settings: it has no {name} of shape {[*piece.whole]}."
            )

    with process_group.sync_errors():
        stored = stored_pieces(folder)
        converted = set()
        if any(learner.optimizer.config.adam_8bit for learner in learners.values()):
            kind = installed().load("optimizer_states", "8bit")
            converted = {*kind.convert_saved(learners, stored, read, skeleton)}
        for name, piece in _pieces(learners, lambda name, _: name in stored).items():
            if name not in converted:
                read(name, piece)
    facts = json.loads((folder / _FACTS_FILE).read_bytes())
    for role, learner in learners.items():
        learner.optimizer.steps = facts[role]["updates"]
        learner.optimizer.round_masters()
        if learner.optimizer.loss_scale:
            learner.optimizer.loss_scale = LossScale(**facts[role].get("loss_scale", {}))
        # The split into micro-batches sets the order of summation, and so affects the last bits.
        learner.limits = learner.limits.with_recorded_budget(facts[role]["max_tokens"])


def _pieces(
    learners: Mapping[str, Learner], has_master: Callable[[str, Tensor], bool]
) -> dict[str, Piece]:
    """Returns this rank's pieces by name. The checkpoint holds the actor's weights already, so the
    state has only those of them for which `has_master(name, parameter)` is true."""
    pieces = {}
    for role, learner in learners.items():
        optimizer = learner.optimizer
        for shard in parameter_shards(learner.model):
            if not (moments := optimizer.moments.get(parameter := shard.parameter)):
                continue
            name, first = f"{role}.{shard.path}.{shard.leaf}", optimizer.zero.owned(parameter).start
            weight = f"{name}.{shard.part}.weight"
            if role != "actor" or has_master(weight, parameter):
                master = optimizer.masters.get(parameter)
                held = held_rows(parameter) if master is None else (master, first)
                pieces[weight] = Piece(*shard.within(*held), shard.whole_shape)
            pieces |= moments.pieces(name, shard, learner)
    return {name: piece for name, piece in pieces.items() if piece.tensor.numel()}
