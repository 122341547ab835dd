"""This module implements AdamW with a schedule and clipping. Its state is allocated lazily."""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn

from areno import ops
from areno.base.config import OptimizerConfig
from areno.base.device import HOST, explain_oom
from areno.base.errors import ArenoError
from areno.base.signals import uninterrupted
from areno.learner.moments import ByteMoments, Moments
from areno.learner.zero import Zero1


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

    @cached_property
    def moments(self) -> dict[Tensor, Moments | ByteMoments]:
        return {parameter: self._new_moments(parameter) for parameter in self.parameters}

    @cached_property
    def masters(self) -> dict[Tensor, Tensor]:
        """Holds fp32 copies of the owned low-precision rows, so small steps do not round away."""
        return {
            p: p.detach()[self.zero.owned(p)].to(self._home(p), torch.float32)
            for p in self.parameters
            if p.dtype != torch.float32
        }

    def forget_state(self) -> None:
        for name in ("moments", "masters"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def round_masters(self) -> None:
        for parameter, master in self.masters.items():
            parameter[self.zero.owned(parameter)].copy_(master)
            self.zero.all_gather(parameter)

    def discard_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @uninterrupted()
    @torch.no_grad()
    def step(self) -> dict[str, float]:
        """Applies the gradients and zeroes them, keeping their memory for the next update."""
        config, zero = self.config, self.zero
        advice = "Use --adam-8bit, --optimizer-state-offload cpu or --lora-rank."
        with explain_oom(advice, is_shared=zero.mesh.process_group.size > 1):
            grads, every, masters = [*map(_gradient, self.parameters)], self.moments, self.masters
        squares = torch.stack([*map(zero.reduce, self.parameters, grads)]).tolist()
        norm = math.sqrt(sum(zero.mesh.process_group.objects(sum(squares))))
        if not math.isfinite(norm):
            raise ArenoError(
                "The gradient is not finite, so the update was not applied. Check the loss and "
                "the advantages for NaN, or lower the learning rate."
            )
        lr = learning_rate(config, self.steps)
        self.steps += 1
        clip = config.grad_clip_norm or math.inf
        for (parameter, moments), grad in zip(every.items(), grads, strict=True):
            owned = zero.owned(parameter)
            own, master = parameter[owned].view(-1), masters.get(parameter)
            for part, exp_avg, exp_avg_sq in moments.chunks(parameter.device, self.steps):
                kept = (own if master is None else master.view(-1))[part]
                ops.adamw(
                    exact := kept.to(own.device),
                    grad[owned].view(-1)[part],
                    exp_avg,
                    exp_avg_sq,
                    None if master is None else own[part],
                    step=self.steps,
                    lr=lr,
                    betas=config.betas,
                    eps=1e-8,
                    # Norms and biases do not decay, as in `transformers`.
                    weight_decay=config.weight_decay if parameter.ndim > 1 else 0.0,
                    grad_scale=min(1.0, clip / (norm + 1e-6)),
                )
                if kept.device != own.device:
                    kept.copy_(exact)
            zero.all_gather(parameter)
        return {"grad_norm": norm, "lr": lr}

    def _new_moments(self, parameter: nn.Parameter) -> Moments | ByteMoments:
        kind = ByteMoments if self.config.adam_8bit and parameter.ndim > 1 else Moments
        return kind(parameter[self.zero.owned(parameter)].numel(), self._home(parameter))

    def _home(self, parameter: Tensor) -> torch.device:
        return HOST if self.config.state_offload == "cpu" else parameter.device


def _gradient(parameter: nn.Parameter) -> Tensor:
    # An update whose rows were all skipped is still an update, with a zero gradient.
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
    return parameter.grad
