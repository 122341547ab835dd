"""The matrices that LoRA can adapt, and the ones that the user's settings select."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from areno.base.config import LoraConfig
from areno.base.errors import ArenoError, did_you_mean
from areno.checkpoint.source import Source
from areno.checkpoint.vocabulary import token_ids
from areno.checkpoint.weights import checkpoint_name, named_shards
from areno.lora.plan import AdapterPlan, Rank, is_under
from areno.nn.experts import ExpertBank, Experts
from areno.nn.layers import Linear
from areno.nn.model import Model

_ALL_LINEAR = "all-linear"
_EXPERTS = "experts"


@dataclass(frozen=True)
class Target:
    kind: Literal["projection", "experts", "router", "embedding", "head"]
    owner: nn.Module
    key: str  # among the owner's adapters
    parts: slice | None = None  # of a fused projection


def targets_of(model: Model, source: Source) -> dict[str, Target]:
    """Returns every matrix that can have an adapter, by the checkpoint's name."""
    return dict(_targets(model, source))


def _targets(model: Model, source: Source) -> Iterator[tuple[str, Target]]:
    for path, module in model.layers.named_modules(prefix="layers"):
        if isinstance(module, Linear):
            names = [checkpoint_name(source.adapter, path, i) for i in range(len(module.out_sizes))]
            for name in dict.fromkeys(names):
                parts = slice(first := names.index(name), first + names.count(name))
                yield name, Target("projection", module, str(first), parts)
        elif isinstance(module, ExpertBank):
            for leaf in module.matrix_names:
                yield (
                    checkpoint_name(source.adapter, f"{path}.{leaf}"),
                    Target("experts", module, leaf),
                )
        if isinstance(module, Experts):
            router = checkpoint_name(source.adapter, f"{path}.router.weight")
            yield router.removesuffix(".weight"), Target("router", module, "router")
    yield checkpoint_name(source.adapter, "embedding"), Target("embedding", model, "embedding")
    if model.score is None:
        yield checkpoint_name(source.adapter, "head"), Target("head", model, "head")


def new_plan(model: Model, source: Source, config: LoraConfig) -> AdapterPlan:
    assert config.rank is not None
    targets, head = targets_of(model, source), checkpoint_name(source.adapter, "head")
    embedding = checkpoint_name(source.adapter, "embedding")
    absent = [] if head in targets else [head]  # a critic takes the actor's settings
    tensors = [*named_shards(model, source.adapter), f"{head}.weight"]
    copied = _copied([*dict.fromkeys(tensors)], config.modules_to_save)
    plan = AdapterPlan(copied=[name for name in copied if not is_under(name, absent)])

    wanted = [each for each in config.target_modules or () if each not in absent]
    left_out = () if wanted else source.adapter.refused_by_peft
    modules = {name.rpartition(".")[0] for name in plan.copied}
    rank = Rank(config.rank, config.alpha / config.rank)
    chosen = (name for name in _chosen(targets, wanted) if not is_under(name, left_out))
    plan.ranks = {name: rank for name in chosen if name not in modules}
    if not plan.ranks:
        raise ArenoError("LoRA has no matrix left to adapt in this model. Train without LoRA.")

    vocabulary = [name for name in (embedding, head) if name in targets]
    whole = [name for name in vocabulary if name in plan.ranks or name in modules]
    tokens = sorted({*source.added_tokens, *token_ids(source, config.trainable_tokens)})
    if tokens and whole and (config.trainable_tokens or whole != vocabulary):
        raise ArenoError(
            f"{whole[0]} cannot be trained both whole and at chosen tokens. Name both "
            f"{' and '.join(vocabulary)} and drop --lora-trainable-tokens, or name neither."
        )
    stored = [embedding] if model.head is None else vocabulary
    if tokens and not whole:
        plan.tokens = dict.fromkeys(stored, tokens)
    elif source.new_rows and not modules >= {*vocabulary}:  # or peft would draw them at random
        plan.replaced = [f"{name}.weight" for name in vocabulary if name not in modules]
    return plan


def _chosen(targets: dict[str, Target], wanted: Collection[str]) -> list[str]:
    """Routed experts match only a word with `experts` in it, and not a bare `down_proj`."""

    def matches(name: str, kind: str, word: str) -> bool:
        if word == _ALL_LINEAR:
            return kind in ("projection", "experts")
        if kind == "experts" and _EXPERTS not in word:
            return False
        return is_under(name, [word]) if kind == "experts" else f".{name}".endswith(f".{word}")

    if not wanted:
        return [name for name, target in targets.items() if target.kind == "projection"]
    for word in wanted:
        if not any(matches(name, target.kind, word) for name, target in targets.items()):
            words = (
                _EXPERTS if t.kind == "experts" else n.split(".")[-1] for n, t in targets.items()
            )
            known = [_ALL_LINEAR, *sorted({*words})]
            raise ArenoError(
                f"LoRA cannot target '{word}'.{did_you_mean(word, known)} "
                f"This model has: {', '.join(known)}."
            )
    return [n for n, target in targets.items() if any(matches(n, target.kind, w) for w in wanted)]


def _copied(tensors: list[str], modules: Collection[str]) -> list[str]:
    for module in modules:
        if not any(is_under(name.rpartition(".")[0], [module]) for name in tensors):
            plain = (name for name in tensors if name.endswith(".weight"))
            known = sorted({name.split(".")[-2] for name in plain})
            raise ArenoError(
                f"There is no module '{module}' to save.{did_you_mean(module, known)} "
                f"This model has: {', '.join(known)}."
            )
    return [name for name in tensors if is_under(name.rpartition(".")[0], modules)]
