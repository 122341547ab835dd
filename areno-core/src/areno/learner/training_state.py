"""This module saves and loads the optimizers' state and the trained roles besides the actor.

Each rank writes its own chunks of whole tensors, so any other parallel layout can read them back.
"""

import json
import pathlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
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
from areno.learner.learner import Learner
from areno.learner.loss_scale import LossScale
from areno.learner.moments import ByteMoments
from areno.nn.sharding import ParameterShard, parameter_shards

_FACTS_FILE = "roles.json"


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


def load_state(learners: Mapping[str, Learner], process_group: Group, folder: Path) -> None:
    for learner in learners.values():
        learner.optimizer.forget_state()
    # An index of the first release may name this module, which only Python 3.13 has.
    sys.modules.setdefault("pathlib._local", pathlib)
    with _plain_errors(ArenoError, f"{folder} does not fit these settings"):
        dcp.load(
            {},
            checkpoint_id=folder,
            planner=_Loader(_chunks(learners, saving=False)),
            **_among(process_group),
        )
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
        optimizer, group = learner.optimizer, learner.mesh.process_group
        for shard in parameter_shards(learner.model):
            if not (moments := optimizer.moments.get(parameter := shard.parameter)):
                continue
            name, owned = f"{role}.{shard.path}.{shard.leaf}", optimizer.zero.owned(parameter)
            master = optimizer.masters.get(parameter)
            held = (parameter.detach(), 0) if master is None else (master, owned.start)
            # The checkpoint holds the actor's weights, so only their fp32 masters are saved here.
            found = {"weight": replace(_chunk(shard, *held), is_optional=role == "actor")}
            if saving and role == "actor" and master is None:
                found.clear()
            if isinstance(moments, ByteMoments):  # 8-bit blocks fit only the layout that made them
                layout = f"rank {group.rank} of {group.size} at width {learner.mesh.tp.size}"
                for kind, tensor in moments.tensors().items():
                    whole = _StateShard(tensor, torch.Size([0] * tensor.ndim), tensor.shape)
                    chunks[f"{name}.8-bit {kind} of {layout}"] = whole
            else:
                for kind, flat in moments.tensors().items():
                    found[kind] = _chunk(shard, flat.view(parameter[owned].shape), owned.start)
            chunks |= {f"{name}.{shard.part}.{k}": c for k, c in found.items() if c.tensor.numel()}
    return chunks


def _chunk(shard: ParameterShard, held: Tensor, first_row: int) -> _StateShard:
    """Returns `shard`'s part of `held`, which holds the parameter's rows from `first_row` on."""
    start = max(shard.rows.start, first_row)
    tensor = held[start - first_row : max(start, shard.rows.stop) - first_row]
    own, cut = shard.of(shard.parameter), shard.cut
    offsets = [start - shard.rows.start, *[0] * (own.ndim - 1)]
    if cut:
        offsets[cut.dim] += cut.start
    return _StateShard(
        tensor, torch.Size(offsets), torch.Size(cut.whole_shape(own) if cut else own.shape)
    )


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
                hint = " --adam-8bit needs the layout that saved it." * ("8-bit" in name)
                raise ValueError(f"it has no {name} of shape {[*chunk.whole]}.{hint}")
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
