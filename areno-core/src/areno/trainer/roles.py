"""A role is one of a worker's models: the actor, or a model that scores the actor's samples."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import get_args

from areno.base.config import ArenoConfig, Head, ModelRole, OptimizerConfig, ScorerConfig
from areno.base.device import Placement
from areno.base.errors import ArenoError
from areno.checkpoint.build import build_skeleton, load_weights, quantize_skeleton
from areno.checkpoint.formats import stored_format
from areno.checkpoint.lora import attach_lora
from areno.checkpoint.peft import Lora
from areno.checkpoint.source import Source
from areno.checkpoint.vocabulary import add_tokens
from areno.distributed.mesh import Mesh
from areno.nn.experts import routed_layers
from areno.nn.lora import adapters_off
from areno.nn.model import Model
from areno.nn.storage import matrices_of
from areno.trainer.memory_plan import MemoryPlan, plan_memory, resident_bytes

# The original AReno's roles declare no head, because these names imply one.
_IMPLIED_HEADS: dict[str, Head] = {"critic": "value", "reward": "reward"}


@dataclass(frozen=True)
class LoadedRole:
    model: Model
    is_base_of_actor: bool = False

    def active(self) -> AbstractContextManager[None]:
        return adapters_off(self.model) if self.is_base_of_actor else nullcontext()


def head_of(role: ModelRole) -> Head:
    if role.head not in (None, *get_args(Head)):
        raise ArenoError(f"The head of '{role.name}' must be one of {get_args(Head)}.")
    return role.head or _IMPLIED_HEADS.get(role.name, "lm")


def role_source(role: ModelRole, actor: Source) -> Source:
    """Opens the role's checkpoint. It follows the actor's added tokens and quantization."""
    source = actor if role.path == actor.name else Source(role.path, actor.hub, actor.model_impl)
    if source.folder == actor.folder:
        return actor
    source.quantize = None if stored_format(source) else actor.quantize
    if actor.new_rows and source.has_tokenizer and head_of(role) != "reward":
        added = actor.tokenizer.added_tokens_decoder
        add_tokens(source, [added[token] for token in sorted(actor.new_rows)])
    return source


def shares_base(role: ModelRole, source: Source, actor: Source, config: ArenoConfig) -> bool:
    """Returns whether the role is the actor's base model, with the LoRA adapters switched off."""
    is_frozen_lm = head_of(role) == "lm" and not role.trainable
    return bool(config.lora) and is_frozen_lm and source.folder == actor.folder


def build_role(
    role: ModelRole, source: Source, config: ArenoConfig, mesh: Mesh, load: bool
) -> Model:
    """Builds the role's model. Unless `load` is set, the model stays on the meta device."""
    head = head_of(role)
    if role.trainable and not role.head and head != "value":
        raise ArenoError(
            f"Besides the actor only the critic trains; '{role.name}' cannot, unless it declares "
            "its `head`."
        )
    model = build_skeleton(source, mesh.tp, Placement.of(config.runtime))
    model.share_tokens(mesh.cp)
    if head == "reward" and not source.is_scorer:
        raise ArenoError(f"{source.name} is no reward model: use a ForSequenceClassification one.")
    if head != "lm":
        model.swap_head_for_score()
    lora = config.lora if role.trainable and config.lora and config.lora.rank else None
    is_frozen = bool(lora) or not role.trainable
    if load:
        load_weights(model, source, is_frozen, mesh)
    elif is_frozen:
        _plan_narrow_storage(model, source)
    if lora:
        attach_lora(model, source, lora, config.seed)
        if model.score is not None:
            model.score.requires_grad_(True)
    return model if role.trainable else model.requires_grad_(False)


def _plan_narrow_storage(skeleton: Model, source: Source) -> None:
    """Gives a frozen skeleton's matrices the size that they will have, judging by the config."""
    quantize_skeleton(skeleton, source)
    stored = source.config.get("dtype") or source.config.get("torch_dtype")
    if skeleton.placement.widens and stored == "bfloat16":
        for matrix in matrices_of(skeleton):
            matrix.data = matrix.data.bfloat16()


def choose_trained(model: Model, source: Source, config: ArenoConfig) -> Lora | None:
    """Sets which of the actor's parameters train, adding any adapters."""
    if config.unfreeze_mm_tower:
        if config.lora or not model.vision:
            raise ArenoError("--unfreeze-mm-tower needs a model with a vision tower, and no LoRA.")
        model.vision.requires_grad_(True)
    if config.router_aux_loss_coef and not routed_layers(model):
        raise ArenoError(f"{source.name} has no router to balance. Drop --router-aux-loss-coef.")
    lora = attach_lora(model, source, config.lora, config.seed) if config.lora else None
    if not config.trains:
        model.requires_grad_(False)
    return lora


def role_optimizer(role: ModelRole, actor: OptimizerConfig) -> OptimizerConfig:
    if role.optimizer_lr is None:
        return actor
    return actor.model_copy(
        update={"lr": role.optimizer_lr, "lr_decay_style": "constant", "lr_warmup_steps": 0}
    )


def check_role(role: ModelRole, source: Source, actor: Source, config: ArenoConfig) -> int:
    """Checks that a role can work, reading no weights, and returns its bytes on a rank."""
    if shares_base(role, source, actor, config):
        return 0
    model = build_role(role, source, config, Mesh.planned(config), load=False)
    # A reward model is given text. The others read the actor's token ids.
    both = source.has_tokenizer and actor.has_tokenizer and source.folder != actor.folder
    compare = both and head_of(role) != "reward"
    if compare and source.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
        raise ArenoError(
            f"The {role.name} {source.name} has another tokenizer than {actor.name}, so it "
            "cannot score that model's tokens. Choose one of the same family."
        )
    return resident_bytes(model, config)


def actor_skeleton(source: Source, config: ArenoConfig, mesh: Mesh) -> Model:
    """Builds the actor as a rank of `mesh` would hold it, adapters included, without weights."""
    model = build_skeleton(source, mesh.tp, Placement.of(config.runtime))
    model.share_tokens(mesh.cp)
    if isinstance(config, ScorerConfig):
        model.swap_head_for_score()
    if config.lora or not config.trains:
        _plan_narrow_storage(model, source)
    choose_trained(model, source, config)
    return model


def plan_worker(source: Source, config: ArenoConfig, available: int) -> MemoryPlan:
    """Checks the model, its adapter and the layout, and plans a rank's memory without weights."""
    return plan_memory(actor_skeleton(source, config, Mesh.planned(config)), config, available)
