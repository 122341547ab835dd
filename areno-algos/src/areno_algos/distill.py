"""In on-policy distillation, the student samples and the teacher grades each of its tokens."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from areno.plugin import ModelRole, PathOrName, TrainSequence
from areno_algos.options import PolicyConfig
from areno_algos.policy import PolicyAlgorithm

if TYPE_CHECKING:
    from areno.plugin import Step


class DistillConfig(PolicyConfig):
    teacher_ckpt: PathOrName
    """The model to imitate. It must have the student's tokenizer."""
    teacher_top_k: int | None = Field(None, ge=1, le=1024)
    """Learn the teacher's probabilities of its K likeliest tokens. Default: of the sampled one."""
    n_samples: int = Field(2, ge=1)
    """Samples of each prompt."""

    @model_validator(mode="after")
    def _whole_distribution(self) -> Self:
        if self.loss:
            self.refuse_given("with --loss", "teacher_top_k")
        params = self.sampling_params()
        if params.is_greedy or params.truncates:
            raise ValueError(
                "distill estimates a KL from samples of the whole distribution, so drop --greedy, "
                "--temperature 0, --top-k and --top-p."
            )
        return self


class Distill(PolicyAlgorithm[DistillConfig]):
    config_type, loss_name = DistillConfig, "distill"
    metric_for_best = "reverse_kl"

    def __init__(self, config: DistillConfig) -> None:
        self.loss_name = "distill_top" if config.teacher_top_k else self.loss_name
        super().__init__(config)

    def roles(self) -> list[ModelRole]:
        return [*super().roles(), ModelRole("teacher", self.config.teacher_ckpt)]

    def step(self, step: "Step") -> None:
        if count := self.config.teacher_top_k:
            rows = [sample.to_train() for sample in step.sample()]
            for row, top in zip(rows, step.score_top("teacher", rows, count), strict=True):
                row.top_tokens = top
        else:
            rows = _graded(step)
            step.metrics["rollout/reverse_kl"] = _reverse_kl(rows)
        self.update(step, rows)

    def evaluate(self, step: "Step") -> dict[str, float]:
        return {"reverse_kl": _reverse_kl(_graded(step))}


def _graded(step: "Step") -> list[TrainSequence]:
    rows = [sample.to_train() for sample in step.sample(greedy_in_eval=False)]
    for row, teacher in zip(rows, step.score("teacher", rows), strict=True):
        row.advantages = [0.0] * len(row.tokens)
        for index in row.trained_indices():
            row.advantages[index] = teacher[index] - row.logprobs[index]
    return rows


def _reverse_kl(rows: list[TrainSequence]) -> float:
    """Returns the estimate of KL(student || teacher), as a mean over the trained tokens."""
    tokens = sum(len(row.trained_indices()) for row in rows)
    return -sum(sum(row.advantages) for row in rows) / max(1, tokens)
