"""Times AReno and TRL on the word problems, until 80% held-out accuracy or 40 steps.

Both sides take the same rows in the same order, with the quickstart's settings. The clock runs
only in training steps, and stops for loading and for scoring the held-out rows.
"""

import argparse
import json
import random
import runpy
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

import harness
from grpo_work import MODEL

TASK = Path(__file__).parents[1] / "examples" / "word_problems"
CURVES = Path(__file__).parents[1] / "docs" / "time_to_result.json"
PROMPTS, SAMPLES, NEW_TOKENS, LR = 4, 8, 16, 2e-5
GOAL, EVAL_INTERVAL, MAX_STEPS = 0.8, 4, 40
TRL_ATTENTION, TRL_MICRO_BATCH = "eager", 8
SCORE = "eval/rewards_mean"

Row = dict[str, Any]
reward_fn = runpy.run_path(str(TASK / "reward.py"))["reward_fn"]


def read(name: str) -> list[Row]:
    return [json.loads(line) for line in (TASK / name).read_text().splitlines()]


def areno_side(rows: list[Row], seed: int, dtype: str) -> harness.Result:
    import areno

    with tempfile.TemporaryDirectory() as scratch:
        lines = areno.train(
            algo="grpo",
            ckpt=MODEL,
            device="cpu",
            dtype=dtype,
            seed=seed,
            dataset=rows,
            shuffle=False,
            epochs=1,
            reward_fn_path=TASK / "reward.py",
            eval_dataset=TASK / "eval.jsonl",
            eval_interval=EVAL_INTERVAL,
            batch_size=PROMPTS,
            n_samples=SAMPLES,
            max_new_tokens=NEW_TOKENS,
            lr=LR,
            lr_decay_style="constant",
            callbacks=[lambda line: line.get(SCORE, 0) >= GOAL],
            save_path=Path(scratch, "run"),
        ).metrics
    return {
        "seconds": [line["time/step_s"] for line in lines if line["step"]],
        "accuracy": {line["step"]: line[SCORE] for line in lines if SCORE in line},
    }


def trl_side(rows: list[Row], seed: int, precision: str) -> harness.Result:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    from trl_side import timed

    held_out, accuracy = read("eval.jsonl"), {}

    def as_chat(row: Row) -> list[dict[str, str]]:
        return [{"role": "user", "content": row["prompt"]}]

    def reward(completions: list[list[Row]], answer: list[int], **_: Any) -> list[float]:
        pairs = zip(answer, completions, strict=True)
        return [reward_fn({"answer": right}, [reply["content"]])[0] for right, (reply,) in pairs]

    class Evaluation(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if state.global_step % EVAL_INTERVAL:
                return
            tokenizer = given["processing_class"]
            chats = [*map(as_chat, held_out)]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
            batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
            greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": True}
            tokens = given["model"].generate(**batch, **greedy)[:, batch.input_ids.shape[1] :]
            replies = tokenizer.batch_decode(tokens, skip_special_tokens=True)
            scores = [reward_fn(r, [text])[0] for r, text in zip(held_out, replies, strict=True)]
            accuracy[state.global_step] = sum(scores) / len(scores)
            control.should_training_stop |= accuracy[state.global_step] >= GOAL

        on_train_begin = on_step_end

    def build(common: dict[str, Any]) -> Any:
        config = trl.GRPOConfig(
            num_generations=SAMPLES,
            max_completion_length=NEW_TOKENS,
            beta=0.0,
            loss_type="dapo",  # a mean over the step's tokens, as in our GRPO
            shuffle_dataset=False,
            seed=seed,
            weight_decay=0.01,
            lr_scheduler_type="constant",
            **common | {"learning_rate": LR},
        )
        dataset = Dataset.from_list([row | {"prompt": as_chat(row)} for row in rows])
        return trl.GRPOTrainer(MODEL, reward, config, dataset, callbacks=[Evaluation()])

    settings = harness.TrlSettings(precision, TRL_ATTENTION, TRL_MICRO_BATCH)
    seconds, _ = timed(build, PROMPTS * SAMPLES, len(rows) // PROMPTS, settings)
    return {"seconds": seconds, "accuracy": accuracy}


def report(curves: dict[str, list[Any]]) -> None:
    """Compares the sides at the last step that every run took, since a run may miss the goal."""
    shared = min(len(curve) for runs in curves.values() for curve in runs)
    for name, runs in curves.items():
        reached = sum(curve[-1][2] >= GOAL for curve in runs)
        step, seconds, accuracy = map(mean, zip(*(c[shared - 1] for c in runs), strict=True))
        print(
            f"{name}: {reached} of {len(runs)} runs reached {GOAL:.0%}. "
            f"At step {step}, the mean is {accuracy:.1%}, after {seconds:.1f} s."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=CURVES, help="docs/chart.py draws this file")
    args = parser.parse_args()
    # Both sides keep fp32 weights to update. With bf16 ones, TRL's steps are a little faster, but
    # most of each update rounds away, and it does not learn.
    has_bf16 = "mixed" in harness.precisions()[1]
    ours, theirs = ("bfloat16", "mixed") if has_bf16 else ("float32", "float32")
    sides = {"AReno": ("areno_side", ours), "TRL": ("trl_side", theirs)}
    curves: dict[str, list[Any]] = {name: [] for name in sides}
    for seed in range(args.seeds):
        rows = random.Random(seed).sample(read("train.jsonl"), PROMPTS * MAX_STEPS)
        for name, (function, precision) in sides.items():
            result = harness.in_new_process(f"time_to_result:{function}", rows, seed, precision)
            clock = [*accumulate(result["seconds"], initial=0.0)]
            curve = [[s, round(clock[s], 1), round(a, 3)] for s, a in result["accuracy"].items()]
            curves[name].append(curve)
            step, seconds, last = curve[-1]
            print(f"{name}, seed {seed}: {last:.1%} at step {step}, after {seconds} s", flush=True)
        args.output.write_text(json.dumps(curves) + "\n")
    report(curves)


if __name__ == "__main__":
    main()
