"""Measures what NF4 costs in held-out loss, and the memory of a QLoRA step for an 8B model."""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from statistics import fmean

import grpo_work
import harness

PROBLEMS = 24


def held_out_loss(problems: Path, quantize: str) -> harness.Result:
    from areno.api import ArenoConfig, Trainer

    runtime = {"device": "cpu", "dtype": "float32", "quantize": quantize}
    config = ArenoConfig(lora={"rank": 1}, runtime=runtime)
    with problems.open(encoding="utf-8") as lines:
        rows = [*map(json.loads, islice(lines, PROBLEMS))]
    with Trainer(1, grpo_work.LARGE_MODEL, custom_config=config) as trainer:
        texts = [f"{row['question']}\n{row['answer']}" for row in rows]
        scores = trainer.score_logprobs("actor", trainer.get_tokenizer()(texts).input_ids)
    return {"losses": [-value for row in scores for value in row[1:]]}


def write_model(config: Path, folder: Path) -> harness.Result:
    import torch
    import transformers

    import random_checkpoint

    random_checkpoint.write(transformers.AutoConfig.from_pretrained(config), folder, torch.bfloat16)
    transformers.AutoTokenizer.from_pretrained(grpo_work.MODEL).save_pretrained(folder)
    return {}


def large_step(config: Path) -> harness.Result:
    rows = [{"prompt": "What is 2 + 3?"}, {"prompt": "What is 4 + 5?"}]
    flags = {"algo": "grpo", "reward-fn-path": grpo_work.__file__, "lora-rank": 16}
    flags |= {"quantize": "nf4", "batch-size": 1, "n-samples": 4, "max-new-tokens": 8}
    with tempfile.TemporaryDirectory() as folder:
        harness.in_new_process("quantized:write_model", config, Path(folder))
        inputs = rows, flags | {"ckpt": folder}, "rollout/generated_tokens"
        return harness.in_new_process("harness:areno_train", *inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loss", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--shape", type=Path, help="a config.json, for a model with random weights")
    args = parser.parse_args()
    for quantize in ("none", "nf4") if args.loss else ():
        losses = harness.in_new_process("quantized:held_out_loss", args.loss, quantize)["losses"]
        print(f"--quantize {quantize}: a loss of {fmean(losses):.4f} on {len(losses)} tokens")
    if args.shape:
        harness.summarise(args.shape.stem, [large_step(args.shape)])


if __name__ == "__main__":
    main()
