"""Attaches LoRA layers, trainable token rows and fully trained modules to a model."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError
from areno.checkpoint.source import Source, in_any_wrapper
from areno.checkpoint.weights import checkpoint_name, named_shards
from areno.distributed.group import Cut
from areno.lora.peft import Lora
from areno.lora.plan import AdapterPlan, Rank, head_repeats_embeddings, read_plan
from areno.lora.targets import Target, new_plan, targets_of
from areno.nn.experts import ExpertBank
from areno.nn.layers import Linear
from areno.nn.lora import Adapters, LowRank, Original, TiedLowRank, TokenRows
from areno.nn.model import Model
from areno.nn.sharding import shrink
from areno.nn.weight_sharding import all_rows
from areno.ops.quantized import QuantizedMatrix


def attach_lora(
    model: Model, source: Source, config: LoraConfig, seed: int | None, with_score: bool = False
) -> Lora:
    """Freezes `model` and adds new or saved adapters to it, on its device. A model with a
    score head takes all of a saved adapter except its entries for the language head.
    `with_score` makes that head a part of the adapter, trained in full."""
    folder = config.adapter_path and config.adapter_path.expanduser()
    targets, head = targets_of(model, source), checkpoint_name(source.adapter, "head")
    embedding = checkpoint_name(source.adapter, "embedding")
    plan = _saved_plan(folder, model, source) if folder else new_plan(model, source, config)
    if with_score and (score := checkpoint_name(source.adapter, "score.weight")) not in plan.copied:
        plan.copied.append(score)
    model.requires_grad_(False)
    lora, is_tied = Lora(model, source, plan), model.head is None and model.score is None
    _copy_tensors(model, source, plan)

    generator = None if seed is None else torch.Generator().manual_seed(seed % 2**63)
    for name, rank in plan.ranks.items():
        target = targets[name]
        if plan.is_tied and name == head and embedding in lora.adapters:
            adapter: LowRank = TiedLowRank(lora.adapters[embedding], rank.scale)
        else:
            adapter = _new_low_rank(model, target, rank, generator)
        lora.adapters[name] = _place(model, target, adapter)
        if target.kind in ("experts", "router"):
            lora.parameters[name] = f"{name}.weight" if target.kind == "router" else name
    for name, tokens in plan.tokens.items():
        rows = _place(model, targets[name], _token_rows(model, targets[name], tokens))
        lora.token_rows[name] = rows
        if is_tied and head not in (*plan.ranks, *plan.tokens) and model.head is None:
            _place(model, targets[head], rows)
    if folder:
        lora.load(folder)
    return lora


def _saved_plan(folder: Path, model: Model, source: Source) -> AdapterPlan:
    """Reads a saved plan in this model's names and order. `Lora.load` refuses unknown names."""

    def renamed(names: Iterable[str], own: Iterable[str]) -> dict[str, str]:
        by_key = {in_any_wrapper(name): name for name in names}
        return {name: by_key[key] for name in own if (key := in_any_wrapper(name)) in by_key}

    stored, targets = read_plan(folder), targets_of(model, source)
    embedding, head = (checkpoint_name(source.adapter, path) for path in ("embedding", "head"))
    tensors = [*named_shards(model, source.adapter)] + [f"{head}.weight"] * (head in targets)
    vocabulary = [name for name, target in targets.items() if target.owner is model]
    plan = AdapterPlan(
        {name: stored.ranks[key] for name, key in renamed(stored.ranks, targets).items()},
        {name: stored.tokens[key] for name, key in renamed(stored.tokens, vocabulary).items()},
        [*renamed(stored.copied, tensors)],
        [*renamed(stored.replaced, tensors)],
    )
    if stored.is_tied and model.head is None and head in targets:
        is_on_both = head in plan.ranks or embedding not in plan.ranks
        plan.is_tied = is_on_both and head_repeats_embeddings(folder, source)
        if not plan.is_tied:
            warnings.warn(
                f"{folder} sets ensure_weight_tying, but its head was trained apart from its "
                "embeddings. Both are loaded as they are, and go on untied.",
                stacklevel=1,
            )
        elif f"{embedding}.weight" in plan.copied and f"{head}.weight" not in plan.copied:
            plan.copied.append(f"{head}.weight")
    return plan


def _copies_vocabulary(copied: list[str], source: Source) -> bool:
    paths = "embedding.weight", "head.weight"
    return any(checkpoint_name(source.adapter, path) in copied for path in paths)


def _copy_tensors(model: Model, source: Source, plan: AdapterPlan) -> None:
    """Makes the plan's copied tensors trainable. As in `peft`, a copy ends the head's tie unless
    the plan keeps it."""
    if model.score is None and not plan.is_tied and _copies_vocabulary(plan.copied, source):
        model.untie_head()
    named = named_shards(model, source.adapter)
    if checkpoint_name(source.adapter, "embedding.weight") in (*plan.copied, *plan.replaced):
        plan.replaced = [name for name in plan.replaced if name in named]  # a tied head repeats it
    places = {(s.path, s.leaf): name for name in plan.copied for s in named.get(name, ())}
    for name, shards in named.items():
        if name not in plan.copied and (fused := places.get((shards[0].path, shards[0].leaf))):
            raise ArenoError(f"{fused} is one matrix with {name} here. Save both or neither.")
    for (path, leaf), name in places.items():
        owner = model.get_submodule(path)
        if isinstance(owner, QuantizedMatrix):
            module = name.partition(".weight")[0]
            raise ArenoError(f"{module} is quantized, so it can be a LoRA target but not be saved.")
        if (old := dict(owner.named_parameters(recurse=False)).get(leaf)) is not None:
            is_matrix = old in {*model.matrices()} and owner is not model.score
            model.originals.append(
                Original(owner, leaf, model.placement.dtype if is_matrix else old.dtype)
            )


def _place(model: Model, target: Target, adapter: Any) -> Any:
    owner = target.owner
    assert isinstance(owner, Linear | ExpertBank | Model)
    owner.adapters = owner.adapters or Adapters()
    device = model.embedding.weight.device
    owner.adapters[target.key] = adapter.to(device, model.placement.activation_dtype)
    return adapter


def _new_low_rank(
    model: Model, target: Target, rank: Rank, generator: torch.Generator | None
) -> LowRank:
    """Builds an adapter that changes nothing yet. Its random matrix is drawn whole, so that it
    starts the same however the model is sharded."""
    shape, down_cuts, up_cuts = _layout(model, target, rank.size)
    with torch.device("meta" if model.embedding.weight.is_meta else "cpu"):
        adapter = LowRank(shape, *rank)
    if target.kind == "embedding":  # a token's own column starts at zero, as in the LoRA paper
        nn.init.normal_(adapter.up, generator=generator)
    else:
        nn.init.uniform_(adapter.down, -(shape[-1] ** -0.5), shape[-1] ** -0.5, generator)
    if down_cuts:
        whole = adapter.down.detach()
        shrink(adapter, "down", *down_cuts)
        shrink(adapter, "up", *up_cuts)
        adapter.down.data.copy_(down_cuts[0].of(whole))
    return adapter


def _layout(model: Model, target: Target, rank: int) -> tuple[list[int], list[Cut], list[Cut]]:
    """Returns the shape to build an adapter for, and the cuts of its `down` and of its `up`.

    A projection's adapter has one matrix sharded with it, and the experts' both. Every rank has
    the whole of any other adapter.
    """
    owner, sizes = target.owner, [model.config.vocab_size, model.config.hidden_size]
    if isinstance(owner, ExpertBank):
        if target.kind == "router":
            return [*owner.get_parameter("router.weight").shape], [], []
        _, *shape = getattr(owner, target.key).shape
        own = [*vars(owner).get("cuts", {}).get(target.key, ())]
        return [owner.count, *shape], own, own
    if not isinstance(owner, Linear):
        return sizes if target.kind == "head" else sizes[::-1], [], []
    assert target.parts is not None
    out_size, cuts = sum(owner.out_sizes[target.parts]), owner.cuts.get("weight", ())[target.parts]
    if cuts and cuts[0].dim:
        return [out_size, cuts[0].whole], [*cuts], [owner.tp.everywhere(out_size)]
    return [out_size, owner.weight.shape[1]], [owner.tp.everywhere(rank)] * bool(cuts), [*cuts]


def _token_rows(model: Model, target: Target, tokens: list[int]) -> TokenRows:
    size, own = model.config.vocab_size, model.vocabulary
    if not tokens or not all(0 <= token < size for token in tokens):
        raise ArenoError(f"The tokens to train must be some of the model's {size}, not {tokens}.")
    weight: Tensor = model.head_weight if target.kind == "head" else model.embedding.weight
    rows = weight.new_zeros(len(tokens), weight.shape[1], dtype=torch.float32)
    if not weight.is_meta:
        weight = all_rows(weight)
        for row, token in zip(rows, tokens, strict=True):
            if own.start <= token < own.start + own.size:
                row.copy_(weight[token - own.start])
        model.tp.sum_(rows)
    return TokenRows(tokens, rows, size)
