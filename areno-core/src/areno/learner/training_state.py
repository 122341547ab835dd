"""This module saves and loads the optimizers' state and the trained roles besides the actor.

Each rank writes its own chunks of whole tensors, so any other parallel layout can read them back.
"""

import json
import pathlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.utils.dlpack import from_dlpack

from areno.base.errors import ArenoError
from areno.distributed.group import Group, collective
from areno.learner.byte_layouts import ByteLayout, convert
from areno.learner.learner import Learner
from areno.learner.loss_scale import LossScale
from areno.learner.moments import ByteMoments
from areno.nn.residency import held_rows, shards_of
from areno.nn.sharding import ParameterShard, parameter_shards

_FACTS_FILE = "roles.json"
# This builds a role's model without weights, as one rank of a tensor-parallel group has it.
Skeleton = Callable[[str, Group], nn.Module]


@dataclass(frozen=True)
class _StateShard:
    tensor: Tensor
    offsets: torch.Size
    whole: torch.Size
    is_optional: bool = False

    @property
    def place(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(self.offsets, self.tensor.shape)


def save_state(learners: Mapping[str, Learner], process_group: Group, folder: Path) -> None:
    with _plain_errors(OSError, f"Cannot write {folder}"):
        dcp.save(
            {},
            # The run flushes its checkpoint itself, but cannot flush another rank's writes.
            storage_writer=_Writer(folder, sync_files=process_group.size > 1),
            planner=_Saver(_chunks(learners, saving=True)),
            **_among(process_group),
        )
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
    # An index of the first release may name this module, which only Python 3.13 has.
    sys.modules.setdefault("pathlib._local", pathlib)
    with _plain_errors(ArenoError, f"{folder} does not fit these settings"):
        chunks = _chunks(learners, saving=False)
        for key in _convert_byte_moments(learners, folder, skeleton):
            del chunks[key]
        dcp.load({}, checkpoint_id=folder, planner=_Loader(chunks), **_among(process_group))
    facts = json.loads((folder / _FACTS_FILE).read_bytes())
    for role, learner in learners.items():
        learner.optimizer.steps = facts[role]["updates"]
        learner.optimizer.round_masters()
        if learner.optimizer.loss_scale:
            learner.optimizer.loss_scale = LossScale(**facts[role].get("loss_scale", {}))
        # The split into micro-batches sets the order of summation, and so affects the last bits.
        learner.limits = learner.limits.with_recorded_budget(facts[role]["max_tokens"])


def _chunks(learners: Mapping[str, Learner], saving: bool) -> dict[str, _StateShard]:
    chunks = {}
    for role, learner in learners.items():
        optimizer = learner.optimizer
        for shard in parameter_shards(learner.model):
            if not (moments := optimizer.moments.get(parameter := shard.parameter)):
                continue
            name, first = f"{role}.{shard.path}.{shard.leaf}", optimizer.zero.owned(parameter).start
            master = optimizer.masters.get(parameter)
            held = held_rows(parameter) if master is None else (master, first)
            # The checkpoint holds the actor's weights, so only their fp32 masters are saved here.
            found = {"weight": replace(_chunk(shard, *held), is_optional=role == "actor")}
            if saving and role == "actor" and parameter.dtype == torch.float32:
                found.clear()
            for kind, tensor in moments.tensors().items():
                if not isinstance(moments, ByteMoments):
                    rows = tensor.view(optimizer.zero.own_values(parameter).shape)
                    found[kind] = _chunk(shard, rows, first)
                elif tensor.numel():
                    chunks[_byte_layout(learner, parameter).key(name, kind)] = _whole(tensor)
            chunks |= {f"{name}.{shard.part}.{k}": c for k, c in found.items() if c.tensor.numel()}
    return chunks


def _chunk(shard: ParameterShard, held: Tensor, first_row: int) -> _StateShard:
    tensor, offsets = shard.within(held, first_row)
    return _StateShard(tensor, torch.Size(offsets), torch.Size(shard.whole_shape))


def _whole(tensor: Tensor) -> _StateShard:
    return _StateShard(tensor, torch.Size([0] * tensor.ndim), tensor.shape)


def _byte_layout(learner: Learner, parameter: Tensor) -> ByteLayout:
    group, is_sharded = learner.mesh.process_group, shards_of(parameter) is not None
    return ByteLayout(group.rank, group.size, learner.mesh.tp.size, is_sharded)


def _convert_byte_moments(
    learners: Mapping[str, Learner], folder: Path, skeleton: Skeleton
) -> Iterator[str]:
    """Loads the 8-bit moments that another layout saved, and yields the keys that they fill."""
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata := reader.read_metadata(), is_coordinator=True)
    saved = ByteLayout.all_in(metadata.state_dict_metadata)

    def read(name: str, layout: ByteLayout, tensors: dict[str, Tensor]) -> None:
        loader = _Loader({layout.key(name, kind): _whole(each) for kind, each in tensors.items()})
        loader.set_up_planner({}, metadata)
        reader.read_data(loader.create_local_plan(), loader).wait()

    parts_at = cache(lambda role, tp: _parts_by_name(role, skeleton(role, tp)))
    for role, learner in learners.items():
        for name, parts in _parts_by_name(role, learner.model).items():
            moments = learner.optimizer.moments.get(parameter := parts[0].parameter)
            own, others = _byte_layout(learner, parameter), saved.get(name, [])
            if isinstance(moments, ByteMoments) and others and own not in others:
                theirs = {other: parts_at(role, other.tp)[name] for other in others}
                convert(moments, (own, parts), theirs, partial(read, name))
                yield from (own.key(name, k) for k, t in moments.tensors().items() if t.numel())


def _parts_by_name(role: str, model: nn.Module) -> dict[str, list[ParameterShard]]:
    found = defaultdict(list)
    for shard in parameter_shards(model):
        found[f"{role}.{shard.path}.{shard.leaf}"].append(shard)
    return found


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Leaves the folder out of the index. A pickled `Path` may not load in another Python."""
        return StorageMeta(save_id=self.save_id)


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, chunks: Mapping[str, _StateShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = chunks

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(
            [
                dcp.WriteItem(
                    MetadataIndex(name, chunk.offsets),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(
                        chunk.place, TensorProperties.create_from_tensor(chunk.tensor), chunk.whole
                    ),
                )
                for name, chunk in self._chunks.items()
            ]
        )

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        # The writer would copy a view of a larger storage, and hold every copy until the file ends.
        return from_dlpack(self._chunks[write_item.index.fqn].tensor)


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: Mapping[str, _StateShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = chunks

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for name, chunk in self._chunks.items():
            stored = self.metadata.state_dict_metadata.get(name)
            if stored is None and chunk.is_optional:
                continue
            if not (isinstance(stored, TensorStorageMetadata) and stored.size == chunk.whole):
                raise ValueError(f"it has no {name} of shape {[*chunk.whole]}.")
            items += create_read_items_for_chunk_list(name, stored, [chunk.place])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._chunks[index.fqn].tensor


def _among(process_group: Group) -> dict[str, Any]:
    return {"process_group": process_group.handle, "no_dist": process_group.size == 1}


@contextmanager
def _plain_errors(kind: type[Exception], what: str) -> Iterator[None]:
    with warnings.catch_warnings(), collective():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise kind(f"{what}: {cause.__context__ or cause}") from None
