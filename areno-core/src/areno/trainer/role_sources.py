"""Finds the model and the adapter that a role's path stands for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from areno.base.config import ArenoConfig, Head, ModelRole
from areno.base.errors import ArenoError
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.chat import customise_chat
from areno.checkpoint.formats import stored_format
from areno.checkpoint.source import Source
from areno.checkpoint.vocabulary import add_tokens, vocab_size
from areno.lora.adopt import adopt_adapter, find_model, score_count
from areno.lora.plan import read_plan
from areno.plugins.registry import installed

# The original AReno's roles declare no head, because these names imply one.
_IMPLIED_HEADS: dict[str, Head] = {"critic": "value", "reward": "reward"}


@dataclass(frozen=True)
class RoleSource:
    base: Source
    adapter: Path | None = None
    classifier: Any = None  # set if a plugin runs this reward model, whole and on rank 0


def head_of(role: ModelRole) -> Head:
    if role.head not in (None, *get_args(Head)):
        raise ArenoError(f"The head of '{role.name}' must be one of {get_args(Head)}.")
    return role.head or _IMPLIED_HEADS.get(role.name, "lm")


def role_source(role: ModelRole, actor: Source, config: ArenoConfig) -> RoleSource:
    """Opens a role's model, run or adapter. It follows the actor's added tokens, and the actor's
    quantization unless it has its own."""
    start = config.lora and config.lora.adapter_path
    start = start.expanduser().resolve() if start else None
    is_actors = role.path == actor.name
    name, adapter = (actor.name, None) if is_actors else find_model(role.path, actor.hub)
    if adapter and (adapter := adapter.resolve()) == start:
        return RoleSource(actor, start)
    base = actor if is_actors else Source(name, actor.hub, actor.model_impl)
    if not adapter and base.folder == actor.folder:
        return RoleSource(actor, start if role.inherits_adapter else None)
    is_reward = head_of(role) == "reward"
    if adapter and is_reward:
        customise_chat(base, adapter=adapter)
    if is_reward and not role.trainable and (role.label or not _is_plain_decoder(base, adapter)):
        classifier = installed().load("classifiers", "transformers")(base, adapter, role.label)
        return RoleSource(base, adapter, classifier)
    if adapter:
        adopt_adapter(base, adapter)
        if is_reward and not base.is_scorer and score_count(adapter):
            base.make_scorer()
    base.quantize = None if stored_format(base) else base.quantize or actor.quantize
    if actor.new_rows and base.has_tokenizer and not is_reward:
        added = actor.tokenizer.added_tokens_decoder
        add_tokens(base, [added[token] for token in sorted(actor.new_rows)])
    return RoleSource(base, adapter)


def _is_plain_decoder(base: Source, adapter: Path | None) -> bool:
    """Returns whether core can run a reward model: a decoder with one score, and plain LoRA."""
    try:
        build_skeleton(base)
        if adapter and read_plan(adapter) and score_count(adapter) > 1:
            return False
    except ArenoError:
        return False
    labels = len(base.config.get("id2label") or ()) or base.config.get("num_labels", 2)
    return labels == 1 or not base.is_scorer


def shares_base(role: ModelRole, source: RoleSource, actor: Source, config: ArenoConfig) -> bool:
    """Returns whether the role runs on the actor's frozen weights, with another adapter or none."""
    are_frozen = (config.lora or not config.trains) and not role.trainable
    is_same = frozen_weights(source.base, config) == frozen_weights(actor, config)
    return bool(are_frozen) and head_of(role) == "lm" and is_same


def frozen_weights(base: Source, config: ArenoConfig) -> tuple[object, ...]:
    """Returns what is equal for two models only if they load the same weights below any adapter."""
    size = base.stored_vocab_size and vocab_size(base)
    quantize = config.runtime.quantize or base.quantize
    return base.folder.resolve(), base.replaced, base.new_rows, size, quantize
