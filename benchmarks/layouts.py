"""Prints the table in docs/scaling.md: what `--dry-run` plans for GPUs of 80 GB.

A step is one SFT update on 128 rows of about 4,000 tokens, in bf16. No weights are needed.
"""

import io
import json
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig

import areno
from grpo_work import MODEL

# These are the shapes of Llama 3.1 8B, Qwen2.5 32B and Llama 3.1 70B.
KEYS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
SHAPES = {
    "8B": (32, 4096, 14336, 32, 128256),
    "32B": (64, 5120, 27648, 40, 152064),
    "70B": (80, 8192, 28672, 64, 128256),
}
LAYOUTS = [{}, {"fsdp": True}, {"fsdp": True, "tp_size": 2}, {"fsdp": True, "cp_size": 8}]


def planned(folder: Path, **layout: int) -> list[str]:
    rows = [{"text": f"{number}" + " word" * 4000} for number in range(4)]
    with redirect_stdout(text := io.StringIO()):
        areno.train(
            algo="sft",
            ckpt=folder,
            dataset=rows,
            batch_size=128,
            dry_run=True,
            plan_gpu_gb=80,
            **layout,
        )
    held = re.search(r"Memory: ([\d.]+)", plan := text.getvalue())[1]
    if not (longest := re.search(r"a row of ([\d,]+) tokens", plan)):
        return [f"{float(held):.0f} GB", "does not fit"]
    return [f"{float(held):.0f} GB", longest[1]]


if __name__ == "__main__":
    print("| Model | GPUs | Flags | State | Longest row |\n|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = LlamaConfig(
                **dict(zip(KEYS, shape, strict=True)),
                num_key_value_heads=8,
                max_position_embeddings=1 << 17,
            )
            settings = config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
            Path(folder, "config.json").write_text(json.dumps(settings))
            AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
            for gpus in (8, 64):
                for layout in LAYOUTS:
                    flags = (f"--{key.replace('_', '-')} {value}" for key, value in layout.items())
                    shown = f"`{' '.join(flags)}`".replace(" True", "") if layout else "none"
                    cells = (
                        name,
                        str(gpus),
                        shown,
                        *planned(Path(folder), world_size=gpus, **layout),
                    )
                    print(f"| {' | '.join(cells)} |", flush=True)
