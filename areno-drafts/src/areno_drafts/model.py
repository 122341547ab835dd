"""Guesses with a smaller model, which runs greedily on an engine of its own."""

import math
from collections.abc import Sequence

from areno.internal import (
    ArenoConfig,
    Mesh,
    SequenceState,
    Source,
    Worker,
    bytes_for_a_rank,
    inference_driver,
    plan_worker,
)
from areno.plugin import ArenoError, SamplingParams
from areno_drafts.drafter import Drafter
from areno_drafts.pacing import Guess

_CACHE_TOKENS = 16_384
# It catches up with new prompts this many tokens at a time, so that it can be stopped in between.
_PASS_TOKENS = 256
_LEAST_CHANCE = 0.3  # below this, another token is not worth its time


class ModelDrafter(Drafter):
    is_slow = True

    def __init__(self, name: str, target: Source, config: ArenoConfig) -> None:
        super().__init__(name, target, config)
        own = {"speculate": "none", "max_cache_tokens": _CACHE_TOKENS}
        runtime = config.runtime.model_copy(update=own)
        try:
            driver = inference_driver(name, target.hub, runtime=runtime)
            self._source, self._config = driver.source, driver.config
            self._plan = plan_worker(self._source, self._config, bytes_for_a_rank(self._config))
        except ArenoError as error:
            raise ArenoError(f"--speculate takes ngram, none or a model. {error}") from error
        if self._plan.state_slots:
            raise ArenoError(f"{name} cannot draft: a recurrent state cannot take a token back.")
        if self._source.has_tokenizer and target.has_tokenizer:
            ours, theirs = self._source.tokenizer.get_vocab(), target.tokenizer.get_vocab()
            if not ours.items() <= theirs.items():
                raise ArenoError(
                    f"{name} has another tokenizer than {target.name}, so it cannot draft for it. "
                    "Give --speculate a smaller model of the same family, or ngram."
                )
        self.nbytes = self._plan.sampling_bytes + _CACHE_TOKENS * self._plan.cache_bytes_per_token

    def load(self) -> None:
        worker = Worker(Mesh())
        worker.load(self._source, self._config, self._plan)
        self._engine = worker.new_engine(
            lambda method, *arguments: method(worker, *arguments),
            plan=self._plan,
            eos_ids=frozenset(),
            decode=None,
        )
        self._engine.scheduler.max_prefill_tokens, self._engine.runs_ahead = _PASS_TOKENS, False

    def guess(self, sequences: Sequence[SequenceState], depth: int) -> list[list[Guess]]:
        """Each guess is a new request, which finds the text so far in the prefix cache."""
        engine, params = self._engine, SamplingParams(greedy=True, max_new_tokens=depth)
        guesses: list[list[Guess]] = [[] for _ in sequences]
        asked = {
            engine.submit(sequence.tokens, params): own
            for sequence, own in zip(sequences, guesses, strict=True)
            if self._can_read(sequence.tokens, depth)
        }
        try:
            for _ in range(depth):
                for output in engine.step():
                    own = asked[output.request_id]
                    own.append(Guess(output.token, math.exp(output.logprob)))
                    if math.prod(each.confidence for each in own) < _LEAST_CHANCE:
                        engine.abort(output.request_id)
                if not (engine.busy and any(guesses)):
                    break
        finally:
            for request_id in asked:
                engine.abort(request_id)
        return guesses

    def _can_read(self, tokens: Sequence[int], depth: int) -> bool:
        """It cannot read an image, or a token that was added to the target."""
        fits = len(tokens) + depth < self._engine.longest_sequence
        return fits and min(tokens) >= 0 and max(tokens) < self._engine.model.config.vocab_size
