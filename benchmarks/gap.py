"""The gap between the sampler's and the trainer's log-probs, on the tests' tiny checkpoints."""

import sys
import tempfile
from pathlib import Path

from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import families

CASES = [
    (name, 1)
    for name in ("qwen3-moe", "qwen3.5-moe-text", "gemma4-text", "ling3", "ling2", "minicpm")
]

if __name__ == "__main__":
    for name, ranks in [*CASES, ("qwen3-moe", 2)]:
        config = ArenoConfig(tp_size=ranks, seed=0, runtime={"device": "cpu", "dtype": "float32"})
        with tempfile.TemporaryDirectory() as scratch:
            folder = families.save(Path(scratch), name)
            with Trainer(ranks, folder, custom_config=config) as trainer:
                prompts = [[*range(300, 300 + length)] for length in (3, 40, 150)]
                params = SamplingParams(max_new_tokens=64, ignore_eos=True)
                rows = [
                    TrainSequence.from_rollout(result.prompt_tokens, sequence, 1)
                    for result in trainer.rollout_token_batch(prompts, 7, params)
                    for sequence in result.sequences
                ]
                gap = trainer.train(rows, grpo_loss_fn)["logprob_gap_max"]
        print(f"{name} at --tp-size {ranks}: {gap:.1e}")
