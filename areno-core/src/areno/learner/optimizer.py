"""AdamW with a learning-rate schedule, clipping and loss scaling. State is made on first use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from areno import ops
from areno.base.config import OptimizerConfig
from areno.base.errors import Diverged
from areno.base.signals import uninterrupted
from areno.hardware.device import HOST, explain_oom
from areno.hardware.gpu_memory import lanes, pinned
from areno.learner.moments import Moments
from areno.learner.zero import Zero1, gradient_of
from areno.nn.weight_sharding import shards_of
from areno.plugins.registry import installed

_GROWTH_INTERVAL = 200  # updates
_LARGEST_SCALE = 2.0**24


class NonFiniteGradient(Diverged):
    """The gradient has an infinity or a NaN, so the weights were left as they are."""


@dataclass
class LossScale:
    """Scales an fp16 model's loss, so that small gradients do not round to zero. The scale falls
    when a gradient overflows, and doubles after many updates that did not."""

    value: float = 2.0**16
    clean_updates: int = 0

    def lower(self) -> bool:
        """Lowers the scale after an overflow, and returns whether it could."""
        if self.value == 1:
            return False
        self.value, self.clean_updates = max(1.0, self.value / 4), 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == _GROWTH_INTERVAL:
            self.value, self.clean_updates = min(2 * self.value, _LARGEST_SCALE), 0


def learning_rate(config: OptimizerConfig, step: int) -> float:
    """Returns the learning rate of update `step`, which counts from 0."""
    warmup = config.lr_warmup_steps
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.lr_decay_style == "constant" or not config.lr_decay_steps:
        return config.lr
    done = min(1.0, (step - warmup) / (config.lr_decay_steps - warmup))
    left = 1 - done if config.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.min_lr + (config.lr - config.min_lr) * left


class AdamW:
    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimizerConfig, zero: Zero1 | None = None
    ) -> None:
        self.zero = zero or Zero1()
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.config = config
        self.steps = 0
        for parameter in self.parameters:  # micro-batches add up in fp32
            parameter.grad_dtype = torch.float32
        is_fp16 = any(parameter.dtype == torch.float16 for parameter in self.parameters)
        self.loss_scale = LossScale() if is_fp16 else None

    @cached_property
    def moments(self) -> dict[Tensor, Moments]:
        return {parameter: self._new_moments(parameter) for parameter in self.parameters}

    @cached_property
    def masters(self) -> dict[Tensor, Tensor]:
        """Holds fp32 copies of the owned low-precision rows, so small steps do not round away."""
        return {
            p: pinned(own.to(self._home(p), torch.float32), p.device)
            for p in self.parameters
            if (own := self.zero.own_values(p)).dtype != torch.float32  # FSDP's shards are fp32
        }

    def allocate(self) -> None:
        """Makes the gradients, moments and masters that do not exist yet."""
        advice = "Use --adam-8bit, --optimizer-state-offload cpu or --lora-rank."
        with explain_oom(advice, is_shared=self.zero.mesh.process_group.size > 1):
            _ = [*map(gradient_of, self.parameters)], self.moments, self.masters

    def forget_state(self) -> None:
        for name in ("moments", "masters"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def round_masters(self) -> None:
        for parameter, master in self.masters.items():
            self.zero.own_values(parameter).copy_(master)
            self.zero.all_gather(parameter)

    def zero_gradients(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None or shards_of(parameter):
                gradient_of(parameter).zero_()

    def discard_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
            if shards := shards_of(parameter):
                shards.discard_gradient()

    @uninterrupted()
    @torch.no_grad()
    def step(self) -> dict[str, float]:
        """Applies the gradients and zeroes them, keeping their memory for the next update."""
        self.allocate()
        zero, scale = self.zero, self.loss_scale.value if self.loss_scale else 1.0
        squares = torch.stack([zero.reduce(p) for p in self.parameters]).tolist()
        norm = math.sqrt(sum(zero.mesh.process_group.objects(sum(squares)))) / scale
        if not math.isfinite(norm):
            overflow = " If the model overflows fp16, change --dtype." if self.loss_scale else ""
            raise NonFiniteGradient(
                "The gradient is not finite, so the update was not applied. Check the loss and "
                f"the advantages for NaN, or lower the learning rate.{overflow}"
            )
        lr = learning_rate(self.config, self.steps)
        self.steps += 1
        clip = self.config.grad_clip_norm or math.inf
        with lanes(self.parameters[0].device, self.config.state_offload == "cpu") as streams:
            for parameter, stream in zip(self.parameters, streams, strict=False):
                with stream:
                    self._update(parameter, lr, min(1.0, clip / (norm + 1e-6)) / scale)
        for parameter in self.parameters:
            zero.all_gather(parameter)
        if not self.loss_scale:
            return {"grad_norm": norm, "lr": lr}
        self.loss_scale.count_update()
        return {"grad_norm": norm, "lr": lr, "loss_scale": scale}

    def _update(self, parameter: nn.Parameter, lr: float, grad_scale: float) -> None:
        own, master = self.zero.own_values(parameter).view(-1), self.masters.get(parameter)
        if not len(own):
            return
        for part, exp_avg, exp_avg_sq in self.moments[parameter].chunks(self.steps):
            stored = (own if master is None else master.view(-1))[part]
            ops.adamw(
                exact := stored.to(own.device, non_blocking=True),
                self.zero.own_gradient(parameter).view(-1)[part],
                exp_avg,
                exp_avg_sq,
                None if master is None else own[part],
                step=self.steps,
                lr=lr,
                betas=self.config.betas,
                eps=1e-8,
                # Norms and biases do not decay, as in `transformers`.
                weight_decay=self.config.weight_decay if parameter.ndim > 1 else 0.0,
                grad_scale=grad_scale,
            )
            if stored.device != own.device:
                stored.copy_(exact, non_blocking=True)

    def _new_moments(self, parameter: nn.Parameter) -> Moments:
        is_8bit = self.config.adam_8bit and parameter.ndim > 1
        kind = installed().load("optimizer_states", "8bit") if is_8bit else Moments
        return kind(
            self.zero.own_values(parameter).numel(), self._home(parameter), parameter.device
        )

    def _home(self, parameter: Tensor) -> torch.device:
        return HOST if self.config.state_offload == "cpu" else parameter.device
