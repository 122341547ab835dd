"""The inputs and outputs of sampling, and the inputs of training."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from areno.batch.tokens import Tokens

FinishReason = Literal["stop", "length"]

# The tokens that could have been sampled: as ids; as a count, when top-k or top-p kept
# very many; or, under a grammar, as one bit for each token of the vocabulary.
Kept = tuple[int, ...] | int | bytes
# The ids that a model finds likeliest at one position, and then their log-probs.
TopTokens = tuple[list[int], list[float]]


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    greedy: bool = False
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    max_new_tokens: int = Field(16, ge=1)
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    # Left unset, it skips only end and padding tokens. Set to true, it skips every special token.
    skip_special_tokens: bool = True
    max_prompt_len: int | None = Field(None, ge=1)
    max_context_len: int | None = Field(None, ge=2)
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: object) -> object:
        stop = [stop] if isinstance(stop, str) else stop
        if isinstance(stop, list | tuple) and "" in stop:
            raise ValueError("a stop string cannot be empty")
        return stop

    @property
    def is_greedy(self) -> bool:
        # Below this temperature the division overflows, and sampling picks the top token anyway.
        return self.greedy or self.temperature < 1e-6

    @property
    def logprob_temperature(self) -> float:
        """Returns the temperature for log-probs. Greedy tokens use the model's own distribution."""
        return 1.0 if self.is_greedy else self.temperature

    @property
    def truncates(self) -> bool:
        return not self.is_greedy and (self.top_k > 0 or self.top_p < 1)


class Draw(BaseModel):
    """How a token was sampled, so that training scores it under the same distribution."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    temperature: float = Field(1.0, gt=0)
    kept: Kept | None = None
    weight_version: int = 0
    forced: bool = False  # True if a grammar allowed no other token
    # The experts that the preceding tokens were routed to, for routing replay in training.
    routes: tuple[bytes, ...] = Field((), repr=False)


class RolloutSequence(BaseModel):
    resp_tokens: list[int] = []
    resp_logprobs: list[float] = []
    draws: list[Draw] = Field([], repr=False)
    text: str = ""
    finish_reason: FinishReason = "length"


class RolloutResult(BaseModel):
    sequences: list[RolloutSequence] = []
    prompt_tokens: Tokens = []


class TrainSequence(BaseModel):
    """One row to train on. Its per-token lists are aligned with `tokens`, or empty, except that
    `draws` has one entry for each token outside the prompt."""

    model_config = ConfigDict(extra="forbid")

    tokens: Tokens = []
    prompt_mask: list[bool] = []
    loss_mask: list[bool] = []
    logprobs: list[float] = []
    advantages: list[float] = []
    returns: list[float] = []
    values: list[float] = []
    ref_logprobs: list[float] = []
    proximal_logprobs: list[float] = []
    draws: list[Draw] = Field([], repr=False)
    # Another model's likeliest tokens at each position, as `Step.score_top` gives them.
    top_tokens: list[TopTokens] = Field([], repr=False)
    reward: float = 0.0
    # The context starts afresh at these indices, as when an agent's history is rewritten. The loss
    # still treats the row as one sequence.
    restarts: list[int] = []
    # Short forms of `prompt_mask`, and of `advantages` that are all equal.
    prompt_len: int | None = Field(None, ge=0)
    scalar_advantage: float | None = None
    # Accepted for the original AReno, and unused: nothing is padded or masked by token id.
    eos_token_id: int = 0

    @classmethod
    def from_rollout(
        cls,
        prompt_tokens: list[int],
        sequence: RolloutSequence,
        advantage: float | Sequence[float] = 0.0,
    ) -> Self:
        """Builds a row from a rollout. `advantage` is one number, or one per response token."""
        prompt, response = len(prompt_tokens), len(sequence.resp_tokens)
        each = list(advantage) if isinstance(advantage, Sequence) else [advantage] * response
        return cls(
            tokens=prompt_tokens + sequence.resp_tokens,
            prompt_mask=[True] * prompt + [False] * response,
            logprobs=[0.0] * prompt + sequence.resp_logprobs,
            advantages=[0.0] * prompt + each,
            draws=sequence.draws,
        )

    def model_post_init(self, _: object) -> None:
        self.check_alignment()

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(pairwise([0, *self.restarts, len(self.tokens)]))

    def _expand_short_forms(self) -> None:
        if self.prompt_len is not None:
            mask = [index < self.prompt_len for index in range(len(self.tokens))]
            if self.prompt_len > len(mask) or self.prompt_mask not in ([], mask):
                raise ValueError("prompt_len disagrees with tokens or prompt_mask")
            self.prompt_mask = mask
        if self.scalar_advantage is not None:
            mask = self.prompt_mask or [False] * len(self.tokens)
            advantages = [0.0 if in_prompt else self.scalar_advantage for in_prompt in mask]
            if self.advantages not in ([], advantages):
                raise ValueError("scalar_advantage disagrees with advantages; clear one of them")
            self.advantages = advantages

    def check_alignment(self) -> None:
        self._expand_short_forms()
        for name in ("prompt_mask", "loss_mask", "top_tokens", *TOKEN_COLUMNS):
            if len(values := getattr(self, name)) not in (0, len(self.tokens)):
                raise ValueError(
                    f"{name} has {len(values)} entries for {len(self.tokens)} tokens; "
                    "give one for each token, the prompt's too"
                )
        if not all(start < end for start, end in self.spans) and self.restarts:
            raise ValueError("restarts must be rising indices of tokens, after the first")
        if len(self.draws) not in (0, sampled := len(self.response_indices())):
            raise ValueError(f"draws has {len(self.draws)} entries for {sampled} response tokens")

    def response_indices(self) -> list[int]:
        """Returns the indices of the tokens outside the prompt. The first token of a context is
        never included, since nothing predicts it."""
        mask = self.prompt_mask
        return [
            i for start, end in self.spans for i in range(start + 1, end) if not (mask and mask[i])
        ]

    def trained_indices(self) -> list[int]:
        return [i for i in self.response_indices() if not self.loss_mask or self.loss_mask[i]]


# The fields of `TrainSequence` that hold one number per token.
TOKEN_COLUMNS = ("logprobs", "advantages", "returns", "values", "ref_logprobs", "proximal_logprobs")
