"""What only a GPU can show: that a model learns there, how fast, and in how little memory.

It needs no network: every model is random. `--tiny` runs the same code at sizes for a CPU.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import torch
import transformers

import floors
from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.rewards import compute_group_advantages
from areno.base.config import InferenceConfig
from areno.trainer.driver import Driver

SHAPE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
TINY = 64, 64, 128, 2, 4, 2, 16
QWEN3_0_6B, QWEN3_4B = (151936, 1024, 3072, 28, 16, 8, 128), (151936, 2560, 9728, 36, 32, 8, 128)
MEMORY_CAP = 24e9


@dataclass(frozen=True)
class Work:
    shape: tuple[int, ...]
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int

    def draw_prompts(self, seed: int) -> list[list[int]]:
        draw = random.Random(seed)
        return [
            draw.choices(range(self.shape[0]), k=self.prompt_tokens) for _ in range(self.prompts)
        ]

    @property
    def params(self) -> SamplingParams:
        return SamplingParams(max_new_tokens=self.new_tokens, ignore_eos=True)


class Bench:
    def __init__(self, device: str, scratch: Path) -> None:
        self.device, self._scratch = device, scratch
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.bytes_a_second = floors.bandwidth(device)
        self.flops = floors.gemm(device, self.dtype)

    def checkpoint(self, shape: tuple[int, ...]) -> Path:
        if not (folder := self._scratch / "-".join(map(str, shape))).exists():
            sizes = dict(zip(SHAPE_KEYS, shape, strict=True))
            config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True)
            with torch.device(self.device):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
            model.save_pretrained(folder)
        return folder

    def ours(self, work: Work, **settings: object) -> Trainer:
        folder, running = self.checkpoint(work.shape), work.prompts * work.samples
        gc.collect()
        config = ArenoConfig(
            runtime={"device": self.device}, max_running_prompts=running, seed=0, **settings
        )
        return Trainer(1, folder, custom_config=config)

    def theirs(self, work: Work) -> torch.nn.Module:
        folder = self.checkpoint(work.shape)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype).to(
            self.device
        )

    def cached_bytes(self, work: Work) -> int:
        """Of one token."""
        _, _, _, layers, _, kv_heads, head_dim = work.shape
        return layers * 2 * kv_heads * head_dim * self.dtype.itemsize

    def decode_floor(self, work: Work, weights: int) -> float:
        """The seconds to read, in each decode step, the weights and every sequence's cache."""
        tokens = work.prompts * work.samples * (work.prompt_tokens + work.new_tokens / 2)
        read = weights * self.dtype.itemsize + tokens * self.cached_bytes(work)
        return read / self.bytes_a_second

    def seconds(self, function, *arguments) -> float:
        return floors.seconds(self.device, lambda: function(*arguments))


def reward(tokens: list[int]) -> float:
    return fmean(token % 8 == 0 for token in tokens)


def our_step(trainer: Trainer, work: Work, seed: int) -> dict[str, float]:
    rows, rewards = [], []
    for result in trainer.rollout_token_batch(work.draw_prompts(seed), work.samples, work.params):
        rewards += (own := [reward(sequence.resp_tokens) for sequence in result.sequences])
        for sequence, advantage in zip(
            result.sequences, compute_group_advantages(own), strict=True
        ):
            # Never quite zero, so that no row is skipped.
            rows.append(
                TrainSequence.from_rollout(result.prompt_tokens, sequence, advantage or 1e-6)
            )
    return trainer.train(rows, grpo_loss_fn, mini_bs=None) | {"reward": fmean(rewards)}


@torch.no_grad()
def their_rollout(model, work: Work, seed: int, new_tokens: int) -> torch.Tensor:
    prompts = torch.tensor(work.draw_prompts(seed), device=model.device).repeat_interleave(
        work.samples, 0
    )
    options = {"do_sample": True, "top_k": None, "max_new_tokens": new_tokens, "pad_token_id": 0}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)


def their_step(model, optimizer, work: Work, seed: int) -> None:
    """A group is a micro-batch. Its weights have no fp32 masters, which is the faster way."""
    for group in their_rollout(model, work, seed, work.new_tokens).split(work.samples):
        responses = group[:, work.prompt_tokens :]
        advantages = torch.tensor(compute_group_advantages([*map(reward, responses.tolist())]))
        logits = model(group[:, :-1], logits_to_keep=work.new_tokens, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), responses.flatten(), reduction="none"
        )
        (
            (losses.view_as(responses) * advantages.to(losses)[:, None]).mean() / work.prompts
        ).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def learning(bench: Bench) -> None:
    work = Work(TINY, 4, 8, 8, 8)
    with bench.ours(work, optimizer={"lr": 3e-3}) as trainer:
        steps = [our_step(trainer, work, seed) for seed in range(30)]
    first = steps[0]["reward"]
    last = steps[-1]["reward"]
    gap = max(s["logprob_gap_max"] for s in steps)
    print(
        f"A tiny model: reward {first:.2f} -> {last:.2f}; sampler and trainer differ by {gap:.1e}"
    )
    if not (first < 0.3 and last > 0.8):
        sys.exit("FAIL: it did not learn.")


def decoding(bench: Bench, work: Work) -> None:
    config = InferenceConfig(runtime={"device": bench.device}, max_running_prompts=work.prompts)
    with closing(Driver(bench.checkpoint(work.shape), config)) as driver:
        driver.start()
        engine = driver.engine
        for prompt in work.draw_prompts(0):
            engine.submit(prompt, work.params.model_copy(update={"max_new_tokens": 200}))
        while len(engine.step()) < work.prompts:  # until every prompt is prefilled
            if not engine.busy:
                sys.exit("FAIL: the cache never held the whole batch.")
        engine.step(), engine.step()  # which records the step
        ours = (
            bench.seconds(lambda: [engine.step() for _ in range(work.new_tokens)]) / work.new_tokens
        )
    model = bench.theirs(work)
    _, prefill, whole = (
        bench.seconds(their_rollout, model, work, 0, count) for count in (2, 1, 1 + work.new_tokens)
    )
    theirs = (whole - prefill) / work.new_tokens
    floor = bench.decode_floor(work, model.num_parameters())
    print(
        f"Decode, {work.prompts} sequences after {work.prompt_tokens} tokens: "
        f"AReno {work.prompts / ours:.0f} tokens/s, transformers {work.prompts / theirs:.0f}, "
        f"bandwidth floor {work.prompts / floor:.0f}. AReno takes {ours / floor:.2f}x the floor."
    )


def stepping(bench: Bench, work: Work) -> None:
    """The first step of each side compiles kernels and makes AdamW's state, and is not counted."""
    with bench.ours(work, optimizer={"lr": 1e-6, "grad_clip_norm": 1}) as trainer:
        ours = median([bench.seconds(our_step, trainer, work, seed) for seed in range(4)][1:])
    model = bench.theirs(work)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    theirs = median(
        [bench.seconds(their_step, model, optimizer, work, seed) for seed in range(4)][1:]
    )
    weights = model.num_parameters()
    tokens = work.prompts * (work.prompt_tokens + work.samples * work.new_tokens)
    print(
        f"A GRPO step, {work.prompts} x {work.samples} samples of {work.new_tokens} tokens: AReno "
        f"{ours:.2f} s, transformers {theirs:.2f} s ({theirs / ours:.1f}x). Floors: "
        f"{8 * weights * tokens / bench.flops:.3f} s of arithmetic, and "
        f"{work.new_tokens * bench.decode_floor(work, weights):.3f} s of reading in decode."
    )


def under_a_cap(bench: Bench, work: Work) -> None:
    trainer, peak = bench.ours(work, lora={"rank": 16}), ""
    if on_gpu := bench.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, MEMORY_CAP / torch.cuda.mem_get_info()[1])
        )
        torch.cuda.reset_peak_memory_stats()
    with trainer:
        *_, last = (our_step(trainer, work, seed) for seed in range(2))
    if on_gpu:
        peak = (
            f", {torch.cuda.max_memory_reserved() / 1e9:.1f} GB of {MEMORY_CAP / 1e9:.0f} allowed"
        )
    tokens = work.prompt_tokens + work.new_tokens
    print(f"LoRA GRPO at {tokens} tokens: {last['step_e2e_time_s']:.2f} s a step{peak}")
    if not last["grad_norm"] > 0:
        sys.exit("FAIL: the adapters got no gradient.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="run on the CPU, at tiny sizes")
    is_tiny, start = parser.parse_args().tiny, time.perf_counter()
    if not (is_tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Give --tiny to try this program on the CPU.")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench("cpu" if is_tiny else "cuda", Path(scratch))
        print(
            f"{'CPU' if is_tiny else torch.cuda.get_device_name()}: reads "
            f"{bench.bytes_a_second / 1e9:.0f} GB/s, multiplies {bench.flops / 1e12:.2f} TFLOP/s"
        )
        learning(bench)
        if is_tiny:
            works = [Work(TINY, 4, 1, 32, 16), Work(TINY, 2, 4, 16, 8), Work(TINY, 2, 4, 48, 16)]
        else:
            # 256 sequences where they fit, with room for `transformers` to copy its cache.
            each = 1024 * bench.cached_bytes(Work(QWEN3_0_6B, 0, 0, 0, 0))
            batch = min(256, int(0.4 * torch.cuda.mem_get_info()[1] / each) // 16 * 16)
            works = [Work(QWEN3_0_6B, batch, 1, 1024, 32), Work(QWEN3_0_6B, 8, 8, 256, 256)]
            works.append(Work(QWEN3_4B, 2, 4, 3584, 512))
        for measure, work in zip((decoding, stepping, under_a_cap), works, strict=True):
            measure(bench, work)
    print(f"Done in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
