"""Saves and loads the optimizers' state and the trained roles besides the actor.

Each rank writes its own pieces of whole tensors, so any other parallel layout can read them back.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from areno.base.errors import ArenoError
from areno.distributed.group import Group
from areno_quant.moment_layouts import ByteLayout, convert
from areno.learner.learner import Learner
from areno.learner.moments import ByteMoments
from areno.learner.optimizer import LossScale
from areno.learner.pieces import Piece, fill
from areno.learner.state_files import stored_pieces, write_pieces
from areno.nn.sharding import ParameterShard, parameter_shards
from areno.nn.weight_sharding import held_rows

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
        converted = {*_convert_byte_moments(learners, stored, read, skeleton)}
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
                pieces[weight] = _piece(shard, *held)
            for kind, tensor in moments.tensors().items():
                if isinstance(moments, ByteMoments):
                    pieces[_byte_layout(learner, parameter).key(name, kind)] = Piece.all_of(tensor)
                else:
                    rows = tensor.view(optimizer.zero.own_values(parameter).shape)
                    pieces[f"{name}.{shard.part}.{kind}"] = _piece(shard, rows, first)
    return {name: piece for name, piece in pieces.items() if piece.tensor.numel()}


def _piece(shard: ParameterShard, held: Tensor, first_row: int) -> Piece:
    return Piece(*shard.within(held, first_row), shard.whole_shape)


def _byte_layout(learner: Learner, parameter: Tensor) -> ByteLayout:
    group, is_sharded = learner.mesh.process_group, learner.optimizer.zero.is_sharded(parameter)
    return ByteLayout(group.rank, group.size, learner.mesh.tp.size, is_sharded)


def _convert_byte_moments(
    learners: Mapping[str, Learner],
    keys: Iterable[str],
    read: Callable[[str, Piece], None],
    skeleton: Skeleton,
) -> Iterator[str]:
    """Loads the 8-bit moments that another layout saved, and yields the keys that they fill."""
    saved = ByteLayout.all_in(keys)

    def read_blocks(name: str, layout: ByteLayout, tensors: dict[str, Tensor]) -> None:
        for kind, tensor in tensors.items():
            read(layout.key(name, kind), Piece.all_of(tensor))

    parts_at = cache(lambda role, tp: _parts_by_name(role, skeleton(role, tp)))
    for role, learner in learners.items():
        for name, parts in _parts_by_name(role, learner.model).items():
            moments = learner.optimizer.moments.get(parameter := parts[0].parameter)
            own, others = _byte_layout(learner, parameter), saved.get(name, [])
            if isinstance(moments, ByteMoments) and others and own not in others:
                theirs = {other: parts_at(role, other.tp)[name] for other in others}
                convert(moments, (own, parts), theirs, partial(read_blocks, name))
                yield from (own.key(name, k) for k, t in moments.tensors().items() if t.numel())


def _parts_by_name(role: str, model: nn.Module) -> dict[str, list[ParameterShard]]:
    found = defaultdict(list)
    for shard in parameter_shards(model):
        found[f"{role}.{shard.path}.{shard.leaf}"].append(shard)
    return found
