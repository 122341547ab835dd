"""How time and peak memory grow with 10x the samples, response length, dataset and row."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import grpo_work as work
import harness

BASE = {"samples": 4, "tokens": 32, "rows": 100_000}
ROW_BASE = {"replies": 60, "words": 20}  # a chat, and the words in each of its messages
CONTEXTS = {"fits": 1 << 17, "skipped": 1024}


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


def run_row(replies: int, words: int, context: int) -> harness.Result:
    """Runs SFT on one chat and a short row, with a tiny random model and the real tokenizer."""
    import transformers

    import areno

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(tokenizer), num_attention_heads=2, max_position_embeddings=context
    )
    turn = [{"role": role, "content": "word " * words} for role in ("user", "assistant")]
    with tempfile.TemporaryDirectory() as scratch:
        transformers.LlamaForCausalLM(config).save_pretrained(model := Path(scratch, "model"))
        tokenizer.save_pretrained(model)
        start = time.time()
        result = areno.train(
            algo="sft",
            ckpt=model,
            device="cpu",
            dataset=[{"messages": turn * replies}, {"messages": turn}],
            batch_size=2,
            max_steps=1,
            save_path=Path(scratch, "run"),
        )
        opening = (result.path / "config.json").stat().st_mtime - start
    (line,) = result.metrics
    tokens = line["train/sequence_tokens"]
    return {"tokens": tokens, "seconds": line["time/step_s"], "opening": opening}


def each_grown(base: dict[str, int]) -> list[dict[str, int]]:
    return [base, *(base | {name: 10 * size} for name, size in base.items())]


def measure_rows() -> None:
    for outcome, context in CONTEXTS.items():
        for sizes in each_grown(ROW_BASE):
            found = harness.in_new_process("growth:run_row", *sizes.values(), context)
            print(
                "A chat of {replies} replies of {words} words,".format(**sizes),
                f"{outcome}: {found['tokens']:.0f} tokens trained,",
                "{seconds:.2f} s a step, {opening:.1f} s to start, {peak_gb:.2f} GB".format(
                    **found
                ),
                flush=True,
            )


def measure_runs() -> None:
    for sizes in each_grown(BASE):
        found = harness.in_new_process("growth:run", *sizes.values())
        print(
            "{samples} samples of {tokens} tokens, {rows} rows:".format(**sizes),
            "{seconds:.2f} s a step, {opening:.1f} s to start, {peak_gb:.2f} GB".format(**found),
            flush=True,
        )


if __name__ == "__main__":
    parts = {"runs": measure_runs, "rows": measure_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        parts[name]()
