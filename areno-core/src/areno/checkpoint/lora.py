"""This module puts LoRA adapters on a model's projections."""

from collections.abc import Iterator

import torch

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError, did_you_mean
from areno.checkpoint.peft import Lora, in_any_wrapper, read_adapter
from areno.checkpoint.source import Source
from areno.checkpoint.weights import checkpoint_name
from areno.nn.decoder import Decoder
from areno.nn.layers import Linear
from areno.nn.lora import Adapters, LowRank
from areno.nn.sharding import shrink


def attach_lora(model: Decoder, source: Source, config: LoraConfig, seed: int | None) -> Lora:
    """Freezes `model` and adds new or saved adapters to it, on its device."""
    parts = {name: (linear, index) for name, linear, index in _projections(model, source)}
    if config.adapter_path:
        rank, scale, stored = read_adapter(config.adapter_path.expanduser())
        adapted = set(map(in_any_wrapper, stored))
        names = [name for name in parts if f"{in_any_wrapper(name)}.lora_A.weight" in adapted]
    else:
        assert config.rank is not None
        rank, scale = config.rank, config.alpha / config.rank
        names = _targets(list(parts), config.target_modules)

    model.requires_grad_(False)
    lora = Lora({}, rank, scale, model.tp)
    generator = None if seed is None else torch.Generator().manual_seed(seed % 2**63)
    for name in names:
        linear, index = parts[name]
        linear.adapters = linear.adapters or Adapters()
        adapter = _new_adapter(linear, index, rank, scale, generator)
        adapter.to(linear.weight.device, model.placement.activation_dtype)
        linear.adapters[str(index.start)] = lora.adapters[name] = adapter
    if config.adapter_path:
        lora.load(config.adapter_path.expanduser(), source.name)
    return lora


def _new_adapter(
    linear: Linear, parts: slice, rank: int, scale: float, generator: torch.Generator | None
) -> LowRank:
    """Builds the adapter for `parts` of `linear`. Under tensor parallelism, the matrix on the
    projection's sharded side is sharded with it, and the other matrix is replicated."""
    cuts = linear.cuts.get("weight", ())[parts]
    cut = cuts[0] if cuts else None
    in_size = cut.whole if cut and cut.dim else linear.weight.shape[1]
    # The matrix is drawn whole, so that it starts the same however the model is sharded.
    down = torch.empty(rank, in_size).uniform_(-(in_size**-0.5), in_size**-0.5, generator=generator)
    adapter = LowRank(in_size, linear.out_sizes[parts], rank, scale)
    if cut:
        shrink(adapter, "down", cut if cut.dim else linear.tp.everywhere(rank))
        shrink(adapter, "up", *([linear.tp.everywhere(len(adapter.up))] if cut.dim else cuts))
    adapter.down.data.copy_(cut.of(down) if cut and cut.dim else down)
    return adapter


def _projections(model: Decoder, source: Source) -> Iterator[tuple[str, Linear, slice]]:
    """Yields each projection's checkpoint name, its `Linear`, and the fused parts that it spans."""
    for path, module in model.layers.named_modules(prefix="layers"):
        if isinstance(module, Linear):
            names = [checkpoint_name(source.adapter, path, i) for i in range(len(module.out_sizes))]
            for name in dict.fromkeys(names):
                yield name, module, slice(names.index(name), names.index(name) + names.count(name))


def _targets(names: list[str], wanted: tuple[str, ...] | None) -> list[str]:
    known = sorted({name.rpartition(".")[2] for name in names})
    for target in wanted or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise ArenoError(
                f"LoRA cannot target '{target}'.{did_you_mean(target, known)} "
                f"This model has: {', '.join(known)}."
            )
    return [name for name in names if f".{name}".endswith(tuple(f".{t}" for t in wanted or known))]
