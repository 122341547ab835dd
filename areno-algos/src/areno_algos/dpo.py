"""Direct preference optimisation (DPO).

The two rows of a pair share their prompt, and each row's reference log-probs are computed once.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from areno.plugin import (
    Algorithm,
    ArenoError,
    Chat,
    Defaults,
    ModelRole,
    PathOrName,
    Row,
    TrainSequence,
)
from areno_algos.offline import OfflineConfig
from areno_algos.options import LossConfig
from areno_algos.pairs import (
    check_pair,
    encode_pair,
    pair_metrics,
)
from areno_algos.row_kinds import are_pairs

if TYPE_CHECKING:
    from areno.plugin import Step


class DPOConfig(LossConfig, OfflineConfig):
    chosen_key: str | None = None
    """The column with the preferred response."""
    rejected_key: str | None = None
    """The column with the other response."""
    dpo_beta: float = Field(0.1, gt=0)
    """How tightly the model is held to the reference."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of preferences thought to be wrong."""
    ref_ckpt: PathOrName | None = None
    """The reference model. Default: --ckpt."""

    @model_validator(mode="after")
    def _pairs_stay_whole(self) -> Self:
        self.refuse_given("in DPO", "answer_key")
        if (self.mini_bs or 0) % 2:
            raise ValueError("--mini-bs counts two rows for a pair, so it must be even.")
        return self

    @property
    def loss_parameters(self) -> dict[str, Any]:
        """Another --loss keeps its own defaults, and gets only the settings that were given."""
        own = {
            parameter: getattr(self, key)
            for parameter, key in (("beta", "dpo_beta"), ("label_smoothing", "label_smoothing"))
            if key in self.model_fields_set or not self.loss
        }
        if twice := own.keys() & self.loss_params.keys():
            raise ArenoError(f"'{min(twice)}' is in --loss-params, and a flag too. Keep one.")
        given = own | self.loss_params
        if self.loss in ("dpo", "ipo", "simpo", "orpo"):
            beta, smoothing = given.get("beta", 1), given.get("label_smoothing", 0)
            are_numbers = all(isinstance(each, int | float) for each in given.values())
            if not (are_numbers and beta > 0 and 0 <= smoothing < 0.5):
                raise ArenoError("Give numbers: a beta above 0, and a label_smoothing below 0.5.")
        return given


class DPO(Algorithm[DPOConfig]):
    config_type = DPOConfig
    defaults = Defaults(lr=3e-6, batch_size=8, one_pass_rows=700)
    metric_for_best = "loss"
    prepares_each_row = True

    @classmethod
    def suits(cls, rows: Sequence[Row]) -> str | None:
        return "a chosen reply and a rejected one" if are_pairs(rows) else None

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        self._reference: dict[tuple[str, int, int], array[float]] = {}
        self._lora = bool(config.lora_rank or config.lora_adapter_path)
        self.loss = config.load_loss("dpo", config.loss_parameters, pairs=True)
        if self.loss.needs_entropy:
            raise ArenoError("A loss for pairs cannot read the entropy, which evaluation lacks.")
        if not self.loss.needs_ref:
            config.refuse_given(f"with --loss {config.loss}, which has no reference", "ref_ckpt")

    def check(self, row: Row) -> None:
        check_pair(row)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        return self.config.within_limits(encode_pair(row, chat))

    def roles(self) -> list[ModelRole]:
        path = self.config.ref_ckpt or self.config.ckpt
        is_other_model = self._lora or self.config.ref_ckpt
        return [ModelRole("ref", path)] if self.loss.needs_ref and is_other_model else []

    def prepare(self, steps: "Iterable[Step]") -> None:
        """Scores every pair under the reference now, so that training holds no second model."""
        if not self.loss.needs_ref or (self._lora and not self.config.ref_ckpt):
            return  # there is no reference, or it shares the actor's frozen weights
        for step in steps:
            self._pairs(step)
        step.trainer.drop_role("ref")

    def step(self, step: "Step") -> None:
        step.train(self._pairs(step), self.loss)

    def evaluate(self, step: "Step") -> dict[str, float]:
        from areno_algos.losses import value_of

        rows = self._pairs(step)
        scores = step.score("actor", rows)
        gains = [
            sum(own) - sum(row.ref_logprobs)
            if self.loss.needs_ref
            else sum(own) / len(row.trained_indices())
            for own, row in zip(scores, rows, strict=True)
        ]
        metrics = pair_metrics(
            [self.config.dpo_beta * g for g in gains], self.config.label_smoothing
        )
        return metrics | ({"loss": value_of(self.loss, rows, scores)} if self.config.loss else {})

    def _pairs(self, step: "Step") -> list[TrainSequence]:
        rows = {
            (e.place, e.index, side): row
            for e in step.examples
            for side, row in enumerate(e.sequences)
        }
        if not self.loss.needs_ref:
            return list(rows.values())
        new = {key: row for key, row in rows.items() if key not in self._reference}
        if new:
            scores = step.score("ref" if self.roles() else "actor", list(new.values()))
            self._reference |= {
                key: array("f", each) for key, each in zip(new, scores, strict=True)
            }
        for key, row in rows.items():
            row.ref_logprobs = self._reference[key].tolist()
        return list(rows.values())
