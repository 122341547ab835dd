"""KTO, which learns from single replies that are labelled good or bad."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from areno.plugin import (
    Algorithm,
    ArenoError,
    Chat,
    Columns,
    Defaults,
    ModelRole,
    PathOrName,
    Row,
    TrainSequence,
    as_chat,
    check_text_or_chat,
    tools_of,
)
from areno_algos.encoding import encode_response, encode_turns
from areno_algos.offline import OfflineConfig
from areno_algos.pairs import SIDES, check_pair, encode_pair
from areno_algos.row_kinds import LABEL_KEYS, VERDICTS, are_judged

if TYPE_CHECKING:
    from areno.plugin import Step


class KTOConfig(OfflineConfig):
    response_key: Columns = None
    """The column with the response. Several, separated by commas, become a JSON object."""
    chosen_key: str | None = None
    """The column with the preferred response."""
    rejected_key: str | None = None
    """The column with the other response."""
    label_key: str | None = None
    """The column that says whether the response is good. Default: label, or kto_tag."""
    kto_beta: float = Field(0.1, gt=0)
    """How tightly the model is held to the reference."""
    desirable_weight: float = Field(1.0, gt=0)
    """The weight of a good response's loss."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of a bad response's loss."""
    ref_ckpt: PathOrName | None = None
    """The reference model. Default: --ckpt."""

    @model_validator(mode="after")
    def _needs_several_rows(self) -> Self:
        if self.batch_size < 2:
            raise ValueError("KTO estimates a KL across a step's rows. Raise --batch-size to 2.")
        return self


class KTO(Algorithm[KTOConfig]):
    config_type = KTOConfig
    # A label says less than a pair. At a higher rate, good and bad replies may fall together.
    defaults = Defaults(lr=1.5e-6, batch_size=16, one_pass_rows=2500)
    metric_for_best = "loss"

    @classmethod
    def suits(cls, rows: Sequence[Row]) -> str | None:
        return "a reply that is marked good or bad" if are_judged(rows) else None

    def check(self, row: Row) -> None:
        if self._is_pair(row):
            return check_pair(row)
        self._is_good(row)
        for key in (
            ("prompt", "response") if "response" in row or "messages" not in row else ["messages"]
        ):
            check_text_or_chat(row, key)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        if self._is_pair(row):
            sides = zip(encode_pair(row, chat), (True, False), strict=True)
            return self.config.within_limits([self._weighted(*side) for side in sides])
        reply, tools = row.get("response"), tools_of(row)
        if isinstance(reply, str):
            sequence = encode_response(chat, row["prompt"], reply, tools)
        else:
            messages = as_chat(row["prompt"]) + reply if reply else row["messages"]
            (sequence,) = encode_turns(chat, messages, tools, first=len(messages) - 1)
        return self.config.within_limits([self._weighted(sequence, self._is_good(row))])

    def roles(self) -> list[ModelRole]:
        return [ModelRole("ref", self.config.ref_ckpt or self.config.ckpt)]

    def step(self, step: "Step") -> None:
        from areno_algos.losses import kto

        rows, kl = self._prepared(step)
        step.metrics["train/kl"] = self.state["kl"] = kl
        step.train(rows, kto.bind(beta=self.config.kto_beta, kl=kl))

    def evaluate(self, step: "Step") -> dict[str, float]:
        from torch import tensor

        rows, kl = self._prepared(step)
        scores = zip(step.score("actor", rows), rows, strict=True)
        gains = tensor([sum(own) - sum(row.ref_logprobs) - kl for own, row in scores])
        weights = tensor([row.advantages[0] for row in rows])
        losses = weights.abs() * (-weights.sign() * self.config.kto_beta * gains).sigmoid()
        return {"loss": float(losses.mean())}

    def _prepared(self, step: "Step") -> tuple[list[TrainSequence], float]:
        """Returns the rows with the reference's log-probs, and the policy's KL from the reference.

        The KL is estimated on each prompt with the reply to another. A step that has only one
        prompt takes the estimate of the step before.
        """
        rows = [row for example in step.examples for row in example.sequences]
        limit = self.config.max_context_len or step.trainer.model_context_len()
        starts = [row.trained_indices()[0] for row in rows]
        prompts = [row.tokens[:start] for row, start in zip(rows, starts, strict=True)]
        mismatched = []
        for index, prompt in enumerate(prompts):
            before = range(index - 1, index - len(rows), -1)
            if (other := next((i for i in before if prompts[i] != prompt), None)) is not None:
                tokens = prompt + rows[other].tokens[starts[other] :]
                mismatched.append(TrainSequence(tokens=tokens[:limit], prompt_len=len(prompt)))
        reference = step.score("ref", [*rows, *mismatched])
        for row, logprobs in zip(rows, reference, strict=False):
            row.ref_logprobs = logprobs
        if not mismatched:
            return rows, self.state.get("kl", 0.0)
        pairs = zip(step.score("actor", mismatched), reference[len(rows) :], strict=True)
        return rows, max(0.0, fmean(sum(own) - sum(theirs) for own, theirs in pairs))

    def _weighted(self, sequence: TrainSequence, is_good: bool) -> TrainSequence:
        weight = self.config.desirable_weight if is_good else -self.config.undesirable_weight
        sequence.advantages = [weight] * len(sequence.tokens)
        return sequence

    def _is_pair(self, row: Row) -> bool:
        """A pair is a good reply and a bad one. A row that has a label is read by that."""
        keys = [self.config.label_key] if self.config.label_key else LABEL_KEYS
        has_label = any(dict.get(row, key) is not None for key in keys)
        has_reply = any(dict.get(row, key) for key in ("response", "messages"))
        return not (has_label and has_reply) and all(dict.get(row, side) for side in SIDES)

    def _is_good(self, row: Row) -> bool:
        keys = [self.config.label_key] if self.config.label_key else LABEL_KEYS
        if not (key := next((key for key in keys if row.get(key) is not None), None)):
            raise ArenoError(f"no '{keys[0]}' says if the reply is good. Name it with --label-key.")
        if (verdict := VERDICTS.get(str(row[key]).strip().lower())) is None:
            raise ArenoError(f"'{key}' is {row[key]!r:.40}. It must be true or false, or 1 or 0.")
        return verdict
