"""How time and peak memory grow with 10x the samples, the response length and the dataset."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import grpo_work as work
import harness

BASE = {"samples": 4, "tokens": 32, "rows": 100_000}


def run(samples: int, tokens: int, rows: int) -> harness.Result:
    import areno

    with tempfile.TemporaryDirectory() as scratch, harness.full_length_responses():
        with (dataset := Path(scratch, "rows.jsonl")).open("w") as file:
            for number in range(rows):
                print(json.dumps({"prompt": f"Tell a story of the number {number:07}."}), file=file)
        start = time.time()
        result = areno.train(
            algo="grpo",
            ckpt=work.MODEL,
            device="cpu",
            dataset=dataset,
            rewards=work.reward_fn,
            batch_size=1,
            n_samples=samples,
            max_new_tokens=tokens,
            max_steps=3,
            eval_share=0,
            save_path=Path(scratch, "run"),
        )
        opening = (result.path / "config.json").stat().st_mtime - start  # written before step 1
    assert all(line["rollout/generated_tokens"] == samples * tokens for line in result.metrics)
    return {"seconds": median(line["time/step_s"] for line in result.metrics), "opening": opening}


if __name__ == "__main__":
    for grown in (None, *BASE):
        sizes = {name: size * (10 if name == grown else 1) for name, size in BASE.items()}
        found = harness.in_new_process("growth:run", *sizes.values())
        print(
            "{samples} samples of {tokens} tokens, {rows} rows:".format(**sizes),
            "{seconds:.2f} s a step, {opening:.1f} s to start, {peak_gb:.2f} GB".format(**found),
            flush=True,
        )
