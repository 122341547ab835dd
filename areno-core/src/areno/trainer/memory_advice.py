"""Out-of-memory advice: finds the settings with which a model would fit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from areno.base.config import ArenoConfig, LoraConfig, ModelRole
from areno.base.errors import ArenoError
from areno.checkpoint.source import Source
from areno.hardware.device import Placement
from areno.plugins.registry import hints, installed
from areno.trainer.memory_plan import DoesNotFit
from areno.trainer.role_sources import RoleSource
from areno.trainer.roles import check_role, plan_worker

Roles = Sequence[tuple[ModelRole, RoleSource]]
UNLIMITED = 1 << 60
_USUAL_RANK = 16


@contextmanager
def with_remedies(
    source: Source, config: ArenoConfig, roles: Roles, available: int, samples: bool = False
) -> Iterator[None]:
    try:
        yield
    except DoesNotFit as error:
        advice = remedies(source, config, roles, available, samples)
        raise ArenoError(f"{error} {advice}") from error


def remedies(
    source: Source, config: ArenoConfig, roles: Roles, available: int, samples: bool
) -> str:
    sizes: dict[str, int] = {}
    for flags, changed in (("", config), *_candidates(config)):
        with suppress(ArenoError):  # such as a quantizer on a checkpoint in another format
            plan = plan_worker(source, changed, UNLIMITED)
            size = plan.least_bytes(samples)
            size += sum(check_role(*role, source, changed) for role in roles)
            if size not in sizes.values():
                sizes[flags] = size
    sizes.pop("", None)  # it only shows which changes save nothing
    lines = [
        f"\n  {flags}: {size / 1e9:.2f} GB" for flags, size in sizes.items() if size <= available
    ]
    if lines:
        return "These would fit, with room to compute. The first changes least:" + "".join(lines)
    least = min(sizes, key=sizes.__getitem__, default=None)
    even = f"Even {least} takes {sizes[least] / 1e9:.2f} GB with room to compute. " if least else ""
    spread = "Raise --tp-size, free" if Placement.of(config.runtime).on_gpu else "Free"
    return f"{even}{spread} some memory, or choose a smaller model."


def _candidates(config: ArenoConfig) -> Iterator[tuple[str, ArenoConfig]]:
    """Yields changes in order of their cost: first to speed, then to what can be learned."""

    def changed(base: ArenoConfig, section: str, **values: Any) -> ArenoConfig:
        return base.model_copy(update={section: getattr(base, section).model_copy(update=values)})

    placement, flags = Placement.of(config.runtime), ""
    if config.trains and config.copies > 1 and not config.fsdp:
        yield "--fsdp", config.model_copy(update={"fsdp": True})
    if config.trains and not config.lora:
        if placement.on_gpu and config.optimizer.state_offload != "cpu":
            yield "--optimizer-state-offload cpu", changed(config, "optimizer", state_offload="cpu")
        if not config.optimizer.adam_8bit:
            yield "--adam-8bit", changed(config, "optimizer", adam_8bit=True)
        flags = f"--lora-rank {_USUAL_RANK} "
        config = config.model_copy(update={"lora": LoraConfig(rank=_USUAL_RANK)})
        yield flags.strip(), config
    if config.lora and config.lora.modules_to_save:
        flags, config = "no --lora-modules-to-save ", changed(config, "lora", modules_to_save=())
        yield flags.strip(), config
    if placement.dtype.itemsize > 2:
        yield f"{flags}--dtype bfloat16", changed(config, "runtime", dtype="bfloat16")
    ours = (name for names in hints()["quantizers"].values() for name in names)
    for name in dict.fromkeys((*ours, *installed().names("quantizers"))):
        if name != config.runtime.quantize:
            yield f"{flags}--quantize {name}", changed(config, "runtime", quantize=name)
