"""One rank: the single copy of the weights, with the engine and the learner that share it."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from areno.checkpoint.export import export_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import load_model
from areno.config import ArenoConfig
from areno.engine.engine import Engine
from areno.engine.pages import PagePool
from areno.engine.request import Decode
from areno.engine.scheduler import Scheduler
from areno.errors import ArenoError
from areno.learner.learner import Learner, LossFn
from areno.learner.optimizer import AdamW
from areno.memory import available_bytes
from areno.sequences import Draw, RolloutSequence, SamplingParams, TrainSequence
from areno.sizing import plan_sizes

# Long prompts are prefilled in chunks, so that running requests keep moving.
_MAX_BATCH_TOKENS = 512


class Worker:
    def __init__(self, source: Source, config: ArenoConfig, decode: Decode | None) -> None:
        self.source = source
        self.sizes = plan_sizes(source.skeleton(), config.runtime, available_bytes())
        self.model = load_model(source)
        page_size = config.runtime.kv_block_size
        pool = PagePool(-(-self.sizes.cache_tokens // page_size), page_size)
        scheduler = Scheduler(pool, config.max_running_prompts, _MAX_BATCH_TOKENS)
        self.engine = Engine(self.model, scheduler, source.eos_ids, decode)
        optimizer = AdamW(self.model.parameters(), config.optimizer)
        self.learner = Learner(self.model, optimizer, self.sizes.limits)

    def generate(
        self, requests: Sequence[tuple[Sequence[int], SamplingParams]]
    ) -> list[RolloutSequence]:
        ids: list[int] = []
        results: dict[int, RolloutSequence] = {}
        try:
            for prompt, params in requests:
                ids.append(self.engine.submit(prompt, params))
            while self.engine.busy:
                results |= {e.request_id: e.result for e in self.engine.step() if e.result}
        finally:
            for request_id in ids:
                self.engine.abort(request_id)
        return [results[request_id] for request_id in ids]

    def train(
        self,
        updates: Sequence[Sequence[TrainSequence]],
        loss_fn: LossFn,
        mini_bs: int | None,
        default: Draw,
    ) -> dict[str, float]:
        """One optimizer step for each list of rows. Counts are summed and the rest averaged."""
        self.sizes.check_training_fits()
        self._check([row for rows in updates for row in rows])
        self.engine.drop_cache()
        reports = []
        for rows in updates:
            try:
                reports.append(self.learner.update(rows, loss_fn, mini_bs, default))
            finally:  # an interrupt may come just after the weights changed
                if self.learner.optimizer.steps > self.engine.weight_version:
                    self.engine.publish()
        # Only the first update sees the weights that the sampler saw.
        for report in reports[1:]:
            report.pop("logprob_gap_max", None)
        return {
            name: (sum if name.endswith("_tokens") else fmean)(
                r[name] for r in reports if name in r
            )
            for name in {name: None for report in reports for name in report}
        }

    def save(self, folder: Path) -> None:
        export_model(self.model, self.source, folder)

    def _check(self, rows: Sequence[TrainSequence]) -> None:
        for number, row in enumerate(rows):
            try:
                row.check_alignment()  # its lists may have been edited
                self.model.check_tokens(row.tokens)
                if len(row.tokens) < 2:
                    raise ArenoError("it needs at least 2 tokens.")
            except ValueError as error:
                raise ArenoError(f"Cannot train on row {number}: {error}") from error
        if not any(row.trained_indices() for row in rows):
            raise ArenoError("No token is left to train on. Check prompt_mask and loss_mask.")
