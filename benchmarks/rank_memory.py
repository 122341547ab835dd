"""Each rank's peak resident memory over two updates on 4 rows of 128 tokens. Linux only."""

import random
import re
from pathlib import Path

import harness
from grpo_work import MODEL


def peaks(world_size: int, tp_size: int) -> harness.Result:
    import areno
    from areno.api import ArenoConfig, TrainSequence, sft_loss_fn

    rows = [TrainSequence(tokens=random.Random(n).choices(range(40_000), k=128)) for n in range(4)]
    with areno.Trainer(world_size, MODEL, custom_config=ArenoConfig(tp_size=tp_size)) as trainer:
        for _ in range(2):
            trainer.train(rows, sft_loss_fn)
        others = getattr(trainer._driver.workers, "_processes", {}).values()
        texts = [
            Path(f"/proc/{pid}/status").read_text() for pid in ("self", *(p.pid for p in others))
        ]
    return {"ranks": [int(re.search(r"VmHWM:\s*(\d+)", text)[1]) * 1024 / 1e9 for text in texts]}


if __name__ == "__main__":
    for layout in ((1, 1), (2, 1), (3, 3)):
        each = harness.in_new_process("rank_memory:peaks", *layout)["ranks"]
        print("World {}, TP {}:".format(*layout), ", ".join(f"{peak:.2f}" for peak in each), "GB")
