"""The base class of policy algorithms. It chooses the loss, and scores rows for it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from areno.plugin import Algorithm, ArenoError, ModelRole, TrainSequence
from areno_algos.options import PolicyConfig

if TYPE_CHECKING:
    from areno.plugin import Step

__all__ = ["PolicyAlgorithm", "PolicyConfig"]

P = TypeVar("P", bound=PolicyConfig)


class PolicyAlgorithm(Algorithm[P]):
    """A policy algorithm trains on its own samples, with the loss `loss_name` or with --loss."""

    loss_name: str

    def __init__(self, config: P) -> None:
        from areno_algos.corrections import with_options

        super().__init__(config)
        stock = {name: getattr(config, key) for name, key in config.loss_settings.items()}
        parameters = config.loss_params if config.loss else stock
        self.loss = with_options(config.load_loss(self.loss_name, parameters), config)
        if parameters.get("use_kl_loss") and not self.loss.needs_ref:
            raise ArenoError("In a run, ask for the KL with --use-kl-loss, not in loss_params.")
        if not self.loss.needs_ref:
            config.refuse_given("without a KL term (--use-kl-loss)", "ref_ckpt")

    def updates_in(self, steps: int) -> int:
        return steps * self.config.updates_per_rollout

    def adapt_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        from areno.plugin import declared
        from areno_algos.corrections import with_options

        config = self.config
        if base := declared(loss_fn):
            self.loss = with_options(base, config)
            return self.loss
        masked = config.off_policy_mask_threshold is not None
        if config.kl_coef or config.entropy_coef or config.corrects_off_policy or masked:
            raise ArenoError(
                "The KL, entropy and off-policy options need a loss declared with "
                "areno.plugin.loss. Declare this one, or turn them off."
            )
        return loss_fn

    def roles(self) -> list[ModelRole]:
        path = self.config.ref_ckpt or self.config.ckpt
        return [ModelRole("ref", path)] if self.loss.needs_ref else []

    def update(self, step: "Step", rows: Sequence[TrainSequence]) -> None:
        if self.loss.needs_ref:
            for row, logprobs in zip(rows, step.score("ref", rows), strict=True):
                row.ref_logprobs = logprobs
        step.train(rows, self.loss, self.config.updates_per_rollout)
