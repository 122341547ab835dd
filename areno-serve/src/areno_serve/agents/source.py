"""The sample source of --agent-fn: each sample is one episode of the user's agent."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from areno.internal import shared_length
from areno.plugin import (
    ArenoError,
    Chat,
    Example,
    Failure,
    Sample,
    SampleRequest,
    SampleSource,
    SourceContext,
)
from areno_serve.agents.episode import EpisodeResult, Turn, join_responses
from areno_serve.agents.runner import EpisodeRunner
from areno_serve.agents.session import SessionEndpoint
from areno_serve.agents.transcript import Transcript
from areno_serve.agents.types import AgentBatch


class AgentSource(SampleSource):
    makes_prompts = gives_rewards = True
    session_endpoint = SessionEndpoint

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        if not (config := context.config).agent_fn:
            raise ArenoError("--sample-source agent needs the agent's file, as --agent-fn.")
        self._runner = EpisodeRunner(config, context.chat, context.notice)
        try:
            if self._runner.takes_batch:
                if config.rollout_plan().is_scored and not context.has_rewards:
                    raise ArenoError("run_agent gives no reward: add --reward or --reward-fn-path.")
                reason = "with run_agent, which handles its own limits"
                config.refuse_given(reason, "truncated_reward")
        except ArenoError:
            self.close()
            raise

    def generate(self, request: SampleRequest) -> Callable[[], None]:
        results: dict[int, dict[int, EpisodeResult]] = defaultdict(dict)

        def on_end(group: int, index: int, result: EpisodeResult) -> None:
            if request.is_trained and (failure := too_long(result.turns, self.context)):
                result = EpisodeResult([], failure=failure)  # with no turn, no reward trains it
            results[group][index] = result
            if len(results[group]) == request.n_samples:
                example, chat = request.examples[group], self.context.chat
                in_order = (each for _, each in sorted(results.pop(group).items()))
                request.deliver(group, [as_sample(example, each, chat) for each in in_order])

        reader = self.context.chat.image_reader
        rows = [
            reader.rows.for_request(each.row, each.image_folder)
            if reader and each.image_folder
            else each.row
            for each in request.examples
        ]
        tokens = [example.prompt_tokens for example in request.examples]
        batch = AgentBatch(rows, [row.get("prompt") for row in rows], tokens, request.n_samples)
        return self._runner.begin(self.context.engine, batch, request.params, on_end)

    def poll(self) -> None:
        self._runner.poll()

    def close(self) -> None:
        self._runner.close()


def as_sample(example: Example, result: EpisodeResult, chat: Chat) -> Sample:
    response, own = join_responses(result.turns), result.rewards
    if result.truncated:
        response.finish_reason = "length"
    return Sample(
        example,
        0,
        response,
        rewards={} if own is None else {"agent": sum(own) if isinstance(own, list) else own},
        failure=result.failure,
        trajectory=Transcript(result.turns, chat),
        turn_rewards=own if isinstance(own, list) else (),
        overran=result.truncated,
    )


def too_long(turns: Sequence[Turn], context: SourceContext) -> Failure | None:
    """An episode is one row, so all of it must fit one pass. A shared prefix counts once."""
    size, own = 0, {*map(id, turns)}
    for last, turn in zip([None, *turns], turns, strict=False):
        size += len(turn.new_tokens) + len(turn.response.resp_tokens)
        if id(turn.parent) not in own:  # under `run_agent`, another sample's turn may hold the rest
            known = last.prompt_tokens + last.response.resp_tokens if last else []
            size += turn.shared_tokens - shared_length(known, turn.prompt_tokens)
    limit, name = context.longest_sample
    detail = f"It has {size:,} tokens in all, and {name} holds {limit:,}."
    return Failure("agent error", detail, "EpisodeTooLong") if size > limit else None
