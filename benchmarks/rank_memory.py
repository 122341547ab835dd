"""Rank 0's resident memory in one update of SmolLM2-360M in fp32, under each layout. Linux only."""

import argparse
import random
import re
from pathlib import Path

import harness

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def resident(kind: str) -> float:
    return (
        int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    )


def measure(model: str, world_size: int, sizes: dict, long_row: int) -> harness.Result:
    """The state is what stays after an update on short rows. The activations are what a long row
    adds to that, at its peak."""
    import areno_distributed.fsdp  # noqa: F401 (libraries are not part of the state)
    from areno.api import ArenoConfig, Trainer, TrainSequence, sft_loss_fn
    from areno.hardware.memory import trim_heap

    def rows(count: int, length: int) -> list[TrainSequence]:
        tokens = (random.Random(n).choices(range(40_000), k=length) for n in range(count))
        return [TrainSequence(tokens=each) for each in tokens]

    config = ArenoConfig(runtime={"activation_checkpointing": False}, **sizes)
    trainer = Trainer(world_size, model, custom_config=config)
    trainer.model_context_len(), trainer.get_tokenizer()
    before = resident("RssAnon")
    with trainer:
        trainer.train(rows(4, 8), sft_loss_fn)
        trim_heap()
        found = {"state": resident("RssAnon") - before, "peak": resident("VmHWM")}
        if long_row:
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
            before = resident("VmRSS")
            trainer.train(rows(1, long_row), sft_loss_fn)
            found["activations"] = resident("VmHWM") - before
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="the length of the long row")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    for layout in ((1, {}, args.tokens), (4, {"fsdp": True}, 0), (2, {"cp_size": 2}, args.tokens)):
        found = harness.in_new_process("rank_memory:measure", args.model, *layout)
        sizes = (
            f"{key} {found[key]:.2f} GB" for key in ("state", "peak", "activations") if key in found
        )
        print(f"World {layout[0]} {layout[1]}:", ", ".join(sizes), flush=True)
