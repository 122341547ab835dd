"""Direct preference optimisation (DPO).

The two rows of a pair share their prompt, and each row's reference log-probs are computed once.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from areno.plugin import (
    Algorithm,
    Chat,
    Defaults,
    ModelRole,
    PathOrName,
    Row,
    TrainSequence,
)
from areno_algos.offline import OfflineConfig
from areno_algos.pairs import (
    check_pair,
    encode_pair,
    pair_metrics,
)
from areno_algos.row_kinds import are_pairs

if TYPE_CHECKING:
    from areno.plugin import Step


class DPOConfig(OfflineConfig):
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

    def check(self, row: Row) -> None:
        check_pair(row)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        return self.config.within_limits(encode_pair(row, chat))

    def roles(self) -> list[ModelRole]:
        path = self.config.ref_ckpt or self.config.ckpt
        return [ModelRole("ref", path)] if self._lora or self.config.ref_ckpt else []

    def prepare(self, steps: "Iterable[Step]") -> None:
        """Scores every pair under the reference now, so that training holds no second model."""
        if self._lora and not self.config.ref_ckpt:
            return  # the reference shares the actor's frozen weights
        for step in steps:
            self._pairs(step)
        step.trainer.drop_role("ref")

    def step(self, step: "Step") -> None:
        from areno_algos.losses import dpo

        loss = dpo.bind(beta=self.config.dpo_beta, label_smoothing=self.config.label_smoothing)
        step.train(self._pairs(step), loss)

    def evaluate(self, step: "Step") -> dict[str, float]:
        rows = self._pairs(step)
        scores = zip(step.score("actor", rows), rows, strict=True)
        gains = [self.config.dpo_beta * (sum(own) - sum(row.ref_logprobs)) for own, row in scores]
        return pair_metrics(gains, self.config.label_smoothing)

    def _pairs(self, step: "Step") -> list[TrainSequence]:
        rows = {
            (e.place, e.index, side): row
            for e in step.examples
            for side, row in enumerate(e.sequences)
        }
        new = {key: row for key, row in rows.items() if key not in self._reference}
        if new:
            scores = step.score("ref" if self.roles() else "actor", list(new.values()))
            self._reference |= {
                key: array("f", each) for key, each in zip(new, scores, strict=True)
            }
        for key, row in rows.items():
            row.ref_logprobs = self._reference[key].tolist()
        return list(rows.values())
