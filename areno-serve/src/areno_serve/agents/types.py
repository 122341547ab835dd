"""The types of the original AReno's agents, which take a batch and return its turns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from areno.plugin import ArenoError, RewardRecord


@dataclass(frozen=True)
class AgentItem:
    record: dict[str, Any]
    prompt: Any
    input_tokens: list[int]
    prompt_index: int
    sample_index: int


@dataclass(frozen=True)
class AgentBatch:
    records: list[dict[str, Any]]
    prompts: list[Any]
    input_tokens: list[list[int]]
    n_samples: int

    @classmethod
    def from_prompt_batch(cls, prompt_batch: Any, n_samples: int) -> "AgentBatch":
        items = prompt_batch.items
        tokens = [item.input_tokens for item in items]
        return cls([item.record for item in items], prompt_batch.prompts, tokens, n_samples)

    def __len__(self) -> int:
        return len(self.records) * self.n_samples

    def iter_samples(self) -> Iterator[AgentItem]:
        for index, row in enumerate(
            zip(self.records, self.prompts, self.input_tokens, strict=True)
        ):
            yield from (AgentItem(*row, index, sample) for sample in range(self.n_samples))


@dataclass
class AgentTrajectoryTurn:
    item: AgentItem
    messages: list[dict[str, Any]]
    response: Any = None
    response_tokens: list[int] = field(default_factory=list)
    response_logprobs: list[float] = field(default_factory=list)
    parsed_tool_calls: list[dict[str, Any]] = field(default_factory=list)
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None

    def __post_init__(self) -> None:
        if self.response is None:
            return
        reply = self.response if isinstance(self.response, dict) else self.response.model_dump()
        if not (own := reply.get("areno")):
            raise ArenoError("`response` must be a whole chat completion from ctx.base_url.")
        self.response_tokens = own["response_tokens"]
        self.response_logprobs = own["response_logprobs"]
        self.parsed_tool_calls = reply["choices"][0]["message"].get("tool_calls") or []


@dataclass
class AgentTrajectory:
    turns: list[AgentTrajectoryTurn] = field(default_factory=list)


@dataclass(frozen=True)
class LossMaskPolicy:
    """A policy selects the tokens to train on. Only sampled tokens have log-probs, so only the
    first two fields can change."""

    assistant_text: bool = True
    assistant_tool_calls: bool = True
    tool_results: bool = False
    final_assistant_text: bool = True
    system_prompt: bool = False
    user_prompt: bool = False

    def __post_init__(self) -> None:
        if (
            self.tool_results
            or self.system_prompt
            or self.user_prompt
            or not self.final_assistant_text
        ):
            raise ArenoError(
                "LossMaskPolicy can change only assistant_text and assistant_tool_calls."
            )


@dataclass
class AgentTrainBatch:
    token_rows: list[list[int]] = field(default_factory=list)
    response_masks: list[list[bool]] = field(default_factory=list)
    loss_masks: list[list[bool]] = field(default_factory=list)
    rollout_logprobs: list[list[float]] = field(default_factory=list)
    rewards: list[float] | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    reward_records: list[RewardRecord] = field(default_factory=list)


@dataclass(frozen=True)
class AgentContext:
    """An `AgentContext` is the `ctx` that an agent gets in its own process."""

    base_url: str
    api_key: str
    max_running_prompts: int

    def get_base_url(self) -> str:
        return self.base_url

    def finish_requests(self) -> None:
        """Does nothing. The original AReno's agents call this, but no request waits for it."""


# A claim holds a prompt's index, a sample's index, and the tokens and log-probs of one reply.
Claim = tuple[int, int, list[int], list[float]]


def turns_in(result: Any) -> list[AgentTrajectoryTurn]:
    if isinstance(result, list | tuple):
        return [turn for each in result for turn in turns_in(each)]
    if not isinstance(result, AgentTrajectory | AgentTrajectoryTurn):
        raise ArenoError(
            f"run_agent gave {result!r:.60}. Return turns, trajectories, or a list of them."
        )
    return result.turns if isinstance(result, AgentTrajectory) else [result]


def claims_in(result: Any) -> list[Claim]:
    return [
        (
            t.item.prompt_index,
            t.item.sample_index,
            list(t.response_tokens),
            list(t.response_logprobs),
        )
        for t in turns_in(result)
    ]
