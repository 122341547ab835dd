"""The settings of `areno eval`."""

from pathlib import Path

from areno.plugin import Columns, Count, Repeated, RewardSettings, SamplingParams


class EvalConfig(RewardSettings):
    n_samples: Count = 1
    """Samples of each prompt. A single one is greedy, unless a sampling flag is given."""
    response_key: Columns = None
    """The column with the response. Several, separated by commas, become a JSON object."""
    compare: Repeated = ()
    """Another model, adapter or run, scored on the same rows and set against --ckpt. Repeatable."""
    pass_threshold: float = 1.0
    """The reward from which a sample passes."""
    output: Path | None = None
    """A new JSONL file for every sample and its reward."""

    def sampling_params(self) -> SamplingParams:
        chosen = self.model_fields_set & {"greedy", "temperature", "top_k", "top_p"}
        greedy = self.greedy or (self.n_samples == 1 and not chosen)
        return super().sampling_params().model_copy(update={"greedy": greedy, "seed": self.seed})
