"""Reward model training on preference pairs. `--reward-ckpt` takes the result."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from areno.plugin import Algorithm, Chat, Defaults, Row, RunConfig, TrainSequence
from areno_algos.encoding import encode_text
from areno_algos.pairs import SIDES, chats_of, check_pair, has_texts, pair_metrics, transcript_of

if TYPE_CHECKING:
    from areno.plugin import Step


class RewardModelConfig(RunConfig):
    trains_scorer: ClassVar = True

    chosen_key: str | None = None
    """The column with the preferred response."""
    rejected_key: str | None = None
    """The column with the other response."""

    @model_validator(mode="after")
    def _pairs_stay_whole(self) -> Self:
        self.refuse_given("in reward_model", "answer_key")
        if (self.mini_bs or 0) % 2:
            raise ValueError("--mini-bs counts two rows for a pair, so it must be even.")
        return self


class RewardModel(Algorithm[RewardModelConfig]):
    config_type = RewardModelConfig
    defaults = Defaults(lr=1e-5, batch_size=8, one_pass_rows=2500)
    metric_for_best = "loss"

    def check(self, row: Row) -> None:
        check_pair(row)

    def encode(self, row: Row, chat: Chat) -> list[TrainSequence]:
        if has_texts(row) and "prompt" not in row:
            texts = [row[side] for side in SIDES]
            row = dict(zip(SIDES, map(transcript_of, texts), strict=True))
            if not (all(row.values()) and chat.tokenizer.chat_template):
                return [_scored_at_end(chat, encode_text(chat, text).tokens) for text in texts]
        chats = chats_of(row)[0]
        return [_scored_at_end(chat, chat.encode_conversation(each)) for each in chats]

    def step(self, step: "Step") -> None:
        from areno_algos.losses import reward_model

        step.train(_rows(step), reward_model)

    def evaluate(self, step: "Step") -> dict[str, float]:
        return pair_metrics([scores[-1] for scores in step.score("actor", _rows(step))])


def _scored_at_end(chat: Chat, tokens: list[int]) -> TrainSequence:
    """`transformers` reads the score after the last token that is not padding. A trained token is
    read from those before it, so the row gets one more, which is never computed."""
    tokenizer, end = chat.tokenizer, len(tokens)
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    while end > 1 and tokens[end - 1] == pad:
        end -= 1
    return TrainSequence(tokens=[*tokens[:end], 0], prompt_len=end)


def _rows(step: "Step") -> list[TrainSequence]:
    return [row for example in step.examples for row in example.sequences]
