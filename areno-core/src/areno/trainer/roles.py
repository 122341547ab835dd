"""A role is one of a worker's models: the actor, or a model that scores the actor's samples."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from areno.base.config import ArenoConfig, LoraConfig, ModelRole, OptimizerConfig, ScorerConfig
from areno.base.errors import ArenoError
from areno.checkpoint.build import build_skeleton, load_weights, quantize_skeleton
from areno.checkpoint.source import Source
from areno.distributed.group import Mesh
from areno.hardware.device import Placement
from areno.lora.attach import attach_lora
from areno.lora.peft import Lora
from areno.nn.adapter_sets import AdapterSet, swap_adapters, using_adapters
from areno.nn.experts import routed_layers
from areno.nn.model import Model
from areno.nn.storage import matrices_of
from areno.trainer.memory_plan import MemoryPlan, plan_memory, resident_bytes
from areno.trainer.role_sources import RoleSource, head_of, shares_base


@dataclass(frozen=True)
class LoadedRole:
    model: Model
    adapters: AdapterSet | None = None  # set if `model` is the actor's, whose own they replace

    def active(self) -> AbstractContextManager[None]:
        return using_adapters(self.model, self.adapters) if self.adapters else nullcontext()


def on_actors_base(actor: Model, source: Source, adapter: Path | None) -> LoadedRole:
    """Returns a role that runs on the actor's frozen weights, with a frozen adapter or none."""
    actors_own = swap_adapters(actor, AdapterSet())
    try:
        if adapter:
            attach_lora(actor, source, LoraConfig(adapter_path=adapter), seed=0)
            actor.requires_grad_(False)
    finally:
        frozen = swap_adapters(actor, actors_own)
    return LoadedRole(actor, frozen)


def build_role(
    role: ModelRole, origin: RoleSource, config: ArenoConfig, mesh: Mesh, load: bool
) -> Model:
    """Builds the role's model. Unless `load` is set, the model stays on the meta device."""
    head, source = head_of(role), origin.base
    if role.trainable and not role.head and head != "value":
        raise ArenoError(
            f"Besides the actor only the critic trains; '{role.name}' cannot, unless it declares "
            "its `head`."
        )
    model = build_skeleton(source, mesh.tp, Placement.of(config.runtime))
    model.share_tokens(mesh.cp)
    if head == "reward" and not source.is_scorer:
        raise ArenoError(f"{role.path} is no reward model: use a ForSequenceClassification one.")
    if head != "lm":
        model.swap_head_for_score()
    lora = config.lora if role.trainable and config.lora and config.lora.rank else None
    if origin.adapter:  # a role that trains goes on with it, in place of a new one
        lora = LoraConfig(adapter_path=origin.adapter)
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
            raise ArenoError("--unfreeze-mm-tower needs a model that is shown images, and no LoRA.")
        model.vision.requires_grad_(True)
    if config.router_aux_loss_coef and not routed_layers(model):
        raise ArenoError(f"{source.name} has no router to balance. Drop --router-aux-loss-coef.")
    with_score = model.score is not None
    lora = attach_lora(model, source, config.lora, config.seed, with_score) if config.lora else None
    if not config.trains:
        model.requires_grad_(False)
    return lora


def role_optimizer(role: ModelRole, actor: OptimizerConfig) -> OptimizerConfig:
    if role.optimizer_lr is None:
        return actor
    return actor.model_copy(
        update={"lr": role.optimizer_lr, "lr_decay_style": "constant", "lr_warmup_steps": 0}
    )


def check_role(role: ModelRole, origin: RoleSource, actor: Source, config: ArenoConfig) -> int:
    """Checks that a role can work, reading no weights, and returns its bytes on a rank."""
    if origin.classifier:
        return int(origin.classifier.nbytes(Placement.of(config.runtime)))
    is_shared, source = shares_base(role, origin, actor, config), origin.base
    if is_shared and not origin.adapter:
        return 0
    model = build_role(role, origin, config, Mesh.planned(config), load=False)
    # A reward model is given text. The others read the actor's token ids.
    both = source.has_tokenizer and actor.has_tokenizer and source is not actor
    compare = both and head_of(role) != "reward"
    if compare and source.tokenizer.get_vocab() != actor.tokenizer.get_vocab():
        raise ArenoError(
            f"The {role.name} {role.path} has another tokenizer than {actor.name}, so it "
            "cannot score that model's tokens. Choose one of the same family."
        )
    if not is_shared:
        return resident_bytes(model, config)
    adapted = {*model.parameters()}
    swap_adapters(model, AdapterSet())
    return sum(parameter.nbytes for parameter in adapted - {*model.parameters()})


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
