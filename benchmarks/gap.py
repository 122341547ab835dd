"""The gap between the sampler's and the trainer's log-probs, on the tests' tiny checkpoints of
every native family, and on any real models that are named."""

import sys
import tempfile
from pathlib import Path

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import families


def gap_of(
    model: str | Path, samples: int, new_tokens: int, ranks: int = 1, **settings: object
) -> float:
    runtime = {"device": "cpu", "activation_checkpointing": True}  # so that nothing is reused
    config = ArenoConfig(tp_size=ranks, seed=0, runtime=runtime, **settings)
    with Trainer(ranks, model, custom_config=config) as trainer:
        prompts = [[*range(300, 300 + length)] for length in (3, 40, 150)]
        params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
        rows = [
            TrainSequence.from_rollout(result.prompt_tokens, sequence, 1)
            for result in trainer.rollout_token_batch(prompts, samples, params)
            for sequence in result.sequences
        ]
        return trainer.train(rows, grpo_loss_fn)["logprob_gap_max"]


if __name__ == "__main__":
    for model in sys.argv[1:]:
        print(f"{model}: {gap_of(model, 2, 16, lora={'rank': 16}):.1e}")
    for name, ranks in [*((name, 1) for name in families.FAMILIES), ("qwen3-moe", 2)]:
        with tempfile.TemporaryDirectory() as scratch:
            gap = gap_of(families.save(Path(scratch), name), 7, 64, ranks)
        print(f"{name} at --tp-size {ranks}: {gap:.1e}")
