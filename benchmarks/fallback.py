"""Times a GRPO step on the transformers fallback and natively, and teaches SmolVLM a task."""

import argparse
import json
import random
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_work
import harness

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The words are arbitrary, so only the picture can give the answer. A guess gets a quarter.
WORDS = {"red": "north", "green": "south", "blue": "east", "yellow": "west"}
TRAINED, HELD_OUT, EPOCHS, BATCH = 16, 16, 8, 4


def time_steps(gsm8k: Path, steps: int, dtype: str) -> None:
    work, found = grpo_work.WORKS["small"], defaultdict(list)
    rows = [{"prompt": text} for text in grpo_work.questions(gsm8k, work.prompts * steps)]
    flags = {"algo": "grpo", "ckpt": work.model, "reward-fn-path": grpo_work.__file__}
    flags |= {"batch-size": work.prompts, "n-samples": work.samples, "dtype": dtype}
    flags |= {"max-new-tokens": work.new_tokens, "lr": grpo_work.LR}
    for impl in ("native", "transformers"):
        inputs = work, rows, flags | {"model-impl": impl}
        found[impl].append(harness.in_new_process("grpo:areno_side", *inputs))
    native, hosted = (harness.summarise(*each)[0] for each in found.items())
    gap = max(found["transformers"][0]["gap"])
    print(f"The fallback takes {hosted / native:.2f}x the time, with a gap of at most {gap:.1e}")


def drawn(number: int) -> tuple[list[dict[str, Any]], str]:
    """Returns a question about a shape of random kind, size and place, and its answer."""
    from PIL import Image, ImageDraw

    draw, colour = random.Random(number), [*WORDS][number % len(WORDS)]
    picture = Image.new("RGB", (128, 128), (draw.randint(200, 255),) * 3)
    x, y, size = draw.randrange(60), draw.randrange(60), draw.randint(30, 66)
    pen = ImageDraw.Draw(picture)
    draw.choice([pen.ellipse, pen.rectangle])((x, y, x + size, y + size), fill=colour)
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": "Which way?"}]
    return [{"role": "user", "content": parts}], WORDS[colour]


def learn_from_pictures() -> None:
    from huggingface_hub import snapshot_download

    from areno.api import ArenoConfig, SamplingParams, Trainer, TrainSequence, sft_loss_fn

    every = [*map(drawn, range(TRAINED + HELD_OUT))]
    config = ArenoConfig(lora={"rank": 8}, optimizer={"lr": 1e-3, "grad_clip_norm": 1}, seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        files = snapshot_download(VISION_MODEL, allow_patterns=["*.json", "model.safetensors"])
        folder = Path(shutil.copytree(files, Path(scratch, "model")))
        settings = folder / "preprocessor_config.json"  # one tile of 64 tokens, and not 17
        settings.write_text(
            json.dumps(json.loads(settings.read_text()) | {"do_image_splitting": False})
        )
        with Trainer(1, folder, custom_config=config) as trainer:

            def answers(tasks: list[Any]) -> list[Any]:
                params = SamplingParams(greedy=True, max_new_tokens=4)
                return trainer.rollout_batch([chat for chat, _ in tasks], 1, params)

            def accuracy() -> float:
                pairs = zip(answers(every[TRAINED:]), every[TRAINED:], strict=True)
                return fmean(word in result.sequences[0].text for result, (_, word) in pairs)

            before, encode, rows = accuracy(), trainer.get_tokenizer().encode, []
            for result, (_, word) in zip(answers(every[:TRAINED]), every, strict=False):
                tokens = result.prompt_tokens + encode(f" {word}<end_of_utterance>")
                rows.append(TrainSequence(tokens=tokens, prompt_len=len(result.prompt_tokens)))
            for start in [*range(0, TRAINED, BATCH)] * EPOCHS:
                trainer.train(rows[start : start + BATCH], sft_loss_fn, None)
            print(f"Of {HELD_OUT} new pictures, {before:.0%} were right, and now {accuracy():.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, to time steps on")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--pictures", action="store_true")
    args = parser.parse_args()
    if args.gsm8k:
        time_steps(args.gsm8k, args.steps, args.dtype)
    if args.pictures:
        learn_from_pictures()


if __name__ == "__main__":
    main()
