"""Times an SFT or DPO step of AReno, of TRL and of Unsloth, in turn, on the same rows."""

import argparse
import json
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

import harness
from areno.data.layouts import ColumnMapper, uses_tools
from grpo_work import LARGE_MODEL, LR, MODEL

MAX_TOKENS = 384
LORA_RANK = 16
BATCH_ROWS = {"sft": 4, "dpo": 2}
# TRL's settings that are tried: rows in a micro-batch, and whether they are packed.
TRL_SETTINGS = {"sft": [(1, False), (4, True)], "dpo": [(1, False), (2, False)]}


def as_chats(row: dict[str, Any]) -> dict[str, Any]:
    if "chosen" in row:
        return {side: row["messages"] + row[side] for side in ("chosen", "rejected")}
    return {"messages": row["messages"][:2]}  # few of the file's whole chats are short enough


def short_rows(path: Path, count: int) -> list[dict[str, Any]]:
    """Returns the first rows that both sides read alike: they have no tools, and need no cut."""
    from transformers import AutoTokenizer

    render = AutoTokenizer.from_pretrained(MODEL).apply_chat_template
    read = map(ColumnMapper(), json.loads(path.read_bytes()))
    rows = (as_chats(row) for row in read if not uses_tools(row))
    short = (r for r in rows if all(len(render(c)["input_ids"]) <= MAX_TOKENS for c in r.values()))
    return list(islice(short, count))


def unshared_rows(gsm8k: Path, count: int) -> list[dict[str, Any]]:
    """Returns solved problems. Each question is the system prompt, so that rows share no prefix."""
    with gsm8k.open(encoding="utf-8") as lines:
        problems = [*map(json.loads, islice(lines, count))]
    turns = [
        {"system": p["question"], "user": "Solve it.", "assistant": p["answer"]} for p in problems
    ]
    return [{"messages": [{"role": r, "content": text} for r, text in t.items()]} for t in turns]


def labelled(model: str, rows: list[dict[str, Any]]) -> harness.Result:
    """TRL cannot find the assistant's turns in this template, so it is given our labels."""
    from transformers import AutoTokenizer

    from areno.plugin import Chat, encode_turns

    tokenizer = AutoTokenizer.from_pretrained(model)
    chat, found = Chat(tokenizer, frozenset({tokenizer.eos_token_id})), []
    for (row,) in (encode_turns(chat, row["messages"]) for row in rows):
        pairs = zip(row.tokens, row.prompt_mask, strict=True)
        found.append(
            {"input_ids": row.tokens, "labels": [-100 if asked else t for t, asked in pairs]}
        )
    return {"rows": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algo", choices=BATCH_ROWS)
    parser.add_argument("data", type=Path, help="a demo file from LLaMA-Factory's data folder")
    parser.add_argument(
        "--lora", action="store_true", help="SFT of the 1.7B, on GSM8K's train.jsonl as the data"
    )
    harness.add_options(parser)
    args = parser.parse_args()

    batch = BATCH_ROWS[args.algo]
    rows = (unshared_rows if args.lora else short_rows)(args.data, batch * args.steps)
    model, rank = (LARGE_MODEL, LORA_RANK) if args.lora else (MODEL, None)
    flags = {"algo": args.algo, "ckpt": model, "batch-size": batch, "lr": LR}
    flags |= {"lora-rank": rank} if rank else {}
    our_precisions, their_precisions = harness.precisions(trains_weights=not rank)
    ours, theirs = defaultdict(list), defaultdict(list)
    own = {dtype: {"dtype": dtype} for dtype in args.areno or our_precisions}
    own |= {name: {"quantize": name} for name in args.quantize}
    given = (
        harness.in_new_process("offline:labelled", model, rows)["rows"]
        if args.algo == "sft"
        else rows
    )
    for _ in range(args.rounds):
        for name, more in own.items():
            inputs = rows, flags | more, "train/sequence_tokens"
            ours[f"AReno, {name}"].append(harness.in_new_process("harness:areno_train", *inputs))
        for micro_batch, packed in TRL_SETTINGS[args.algo]:
            for each in harness.peers(
                args, their_precisions, micro_batch=micro_batch, packed=packed
            ):
                theirs[str(each)].append(each.run(args.algo, model, rank, given, batch))
    harness.report(ours, theirs)
    computed = harness.mean_of(ours, "computed")
    print(f"AReno computes {computed:.0f} tokens, as a shared prefix counts once")
    # The backward pass costs one forward pass under LoRA, and otherwise two. DPO adds a reference.
    passes = (2 if rank else 3) + (args.algo == "dpo")
    harness.report_floor(model, lambda floor: passes * floor.forward(computed))


if __name__ == "__main__":
    main()
