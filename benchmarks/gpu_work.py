"""The random models of the GPU check, and the step that AReno and `transformers` each take."""

import gc
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

import floors
import random_checkpoint
from areno import Trainer
from areno.api import ArenoConfig, SamplingParams, TrainSequence, grpo_loss_fn
from areno.api.rewards import compute_group_advantages
from areno.base.config import RuntimeConfig
from areno.hardware.device import Placement

Figures = dict[str, Any]
SHAPE_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
TINY = 64, 64, 128, 2, 4, 2, 16
QWEN3_0_6B, QWEN3_4B = (151936, 1024, 3072, 28, 16, 8, 128), (151936, 2560, 9728, 36, 32, 8, 128)
LLAMA_8B = 128256, 4096, 14336, 32, 32, 8, 128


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
        self.device, self.scratch = device, scratch
        self.dtype = Placement.of(RuntimeConfig(device=device)).dtype

    @cached_property
    def bytes_a_second(self) -> float:
        return floors.bandwidth(self.device)

    @cached_property
    def flops(self) -> float:
        return floors.gemm(self.device, self.dtype)

    def checkpoint(self, shape: tuple[int, ...]) -> Path:
        if not (folder := self.scratch / "-".join(map(str, shape))).exists():
            sizes = dict(zip(SHAPE_KEYS, shape, strict=True))
            config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True)
            if shape == LLAMA_8B:
                config = transformers.LlamaConfig(**sizes, max_position_embeddings=1 << 17)
            random_checkpoint.write(config, folder, self.dtype)
        return folder

    def ours(
        self, work: Work, dtype: str = "auto", quantize: str | None = None, **settings: object
    ) -> Trainer:
        folder, running = self.checkpoint(work.shape), work.prompts * work.samples
        gc.collect()
        runtime = {"device": self.device, "dtype": dtype, "quantize": quantize}
        config = ArenoConfig(runtime=runtime, max_running_prompts=running, seed=0, **settings)
        return Trainer(1, folder, custom_config=config)

    def theirs(self, work: Work, dtype: torch.dtype | None = None) -> torch.nn.Module:
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self.checkpoint(work.shape), dtype=dtype or self.dtype).to(self.device)

    def cached_bytes(self, work: Work) -> int:
        """Returns the bytes that one token takes in the cache."""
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


def our_step(device: str, trainer: Trainer, work: Work, seed: int) -> dict[str, float]:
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
    metrics = {"reward": fmean(rewards)}
    metrics["update_s"] = floors.seconds(
        device, lambda: metrics.update(trainer.train(rows, grpo_loss_fn, mini_bs=None))
    )
    return metrics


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
