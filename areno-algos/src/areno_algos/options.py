"""The settings that every policy algorithm shares."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from areno.plugin import ArenoError, PathOrName, RolloutConfig, RunConfig, load_named

if TYPE_CHECKING:
    from areno.plugin import Loss

IMPORTANCE_CAP = 2.0


class LossConfig(RunConfig):
    loss: PathOrName | None = None
    """Another loss: a registered name, or FILE:FUNCTION."""
    loss_params: dict[str, Any] = Field(default={})
    """Keyword arguments for --loss."""

    @model_validator(mode="after")
    def _refuse_idle_parameters(self) -> Self:
        if not self.loss:
            self.refuse_given("without --loss", "loss_params")
        return self

    def load_loss(self, stock: str, parameters: Mapping[str, Any], pairs: bool = False) -> "Loss":
        """Returns --loss, or else the `stock` loss. `pairs` says whether the rows are pairs."""
        from areno.plugin import Loss, loss

        found = load_named("losses", self.loss or stock, parameters)
        declared = found if isinstance(found, Loss) else loss()(found)
        if declared.divisor == "pairs" and not pairs:
            raise ArenoError(f"The loss {self.loss} reads pairs, which {self.algo} has none of.")
        if pairs and declared.divisor != "pairs":
            raise ArenoError(
                f"{self.algo} trains on pairs, so the loss {self.loss} must be declared with "
                '@areno.plugin.loss(divisor="pairs").'
            )
        return declared.bind(**parameters)


class PolicyConfig(LossConfig, RolloutConfig):
    # Maps each parameter of the stock loss to the setting that gives its value.
    loss_settings: ClassVar[dict[str, str]] = {}

    updates_per_rollout: int = Field(1, ge=1, le=1024)
    """Passes over each step's samples."""

    use_kl_loss: bool = False
    """Add the KL from the reference model to the loss. --kl-loss-coef implies it."""
    kl_loss_coef: float = Field(0.001, ge=0)
    """The weight of the KL."""
    kl_loss_type: Literal["k1", "k2", "k3", "abs", "kl", "mse", "low_var_kl"] = "k3"
    """The KL's estimator. The last three are the original's names for the first three."""
    ref_ckpt: PathOrName | None = None
    """The reference model. Default: --ckpt."""
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of an entropy bonus."""

    decoupled_loss: bool = True
    """Clip around the trainer's own log-probs, and weight by their ratio to the sampler's."""
    importance_sampling: Literal["none", "truncate", "mask"] = "truncate"
    """Leave that weight as it is, cut it at the cap, or drop tokens beyond the cap."""
    importance_cap: float = Field(IMPORTANCE_CAP, gt=1)
    """The cap for --importance-sampling."""
    off_policy_mask_threshold: float | None = Field(None, ge=0)
    """Drop a below-average sample once its mean log-prob has fallen by more than this."""

    @property
    def kl_coef(self) -> float:
        given = self.model_fields_set
        implied = "kl_loss_coef" in given and "use_kl_loss" not in given
        return self.kl_loss_coef if self.use_kl_loss or implied else 0.0

    @property
    def decoupled(self) -> bool:
        return self.decoupled_loss or self.corrects_off_policy

    @property
    def corrects_off_policy(self) -> bool:
        """Returns whether the user's settings call for importance weights."""
        is_chosen = "importance_sampling" in self.model_fields_set
        return self.max_staleness > 0 or (is_chosen and self.importance_sampling != "none")

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.loss:
            own = set(self.loss_settings.values()) - set(RolloutConfig.model_fields)
            self.refuse_given("with --loss, which takes --loss-params", *sorted(own))
        if not self.kl_coef:
            self.refuse_given("without a KL term (--use-kl-loss)", "kl_loss_type")
            if self.kl_loss_coef:
                self.refuse_given("with --no-use-kl-loss", "kl_loss_coef")
        if self.importance_sampling == "none" or not self.decoupled:
            self.refuse_given("without --importance-sampling", "importance_cap")
        return self
