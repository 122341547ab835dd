"""The stages of the GPU check. Each returns its figures, with a "failure" if they are wrong."""

import json
import sys
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import gpu_commands
from areno.api import TrainSequence
from areno.base.config import InferenceConfig
from areno.checkpoint.weights import stored_tensors
from areno.plugin import Loss
from areno.trainer.driver import Driver
from gpu_work import (
    LLAMA_8B,
    QWEN3_0_6B,
    QWEN3_4B,
    TINY,
    Bench,
    Figures,
    Work,
    our_step,
    their_rollout,
    their_step,
)

MEMORY_CAP = 24e9
# In 16 bits, AReno may be this many times as far from fp32 as `transformers` is.
ERROR_ALLOWED = 2


def machine(bench: Bench) -> Figures:
    import triton

    return {
        "device": torch.cuda.get_device_name() if bench.device == "cuda" else "CPU",
        "dtype": str(bench.dtype),
        **{each.__name__: each.__version__ for each in (torch, triton, transformers)},
        "gb_per_s": bench.bytes_a_second / 1e9,
        "tflop_per_s": bench.flops / 1e12,
    }


def exactness(bench: Bench) -> Figures:
    """Compares 16-bit log-probs and gradients with those of `transformers` in fp32."""
    on_gpu = bench.device == "cuda"
    work = Work(QWEN3_0_6B, 2, 4, 300, 100) if on_gpu else Work(TINY, 2, 4, 24, 16)
    dtype = bench.dtype if on_gpu else torch.bfloat16
    # With no rate and no momentum, the weights stay, and the first moment is the gradient.
    optimizer = {"lr": 0, "betas": (0, 0)}
    with bench.ours(work, str(dtype).removeprefix("torch."), optimizer=optimizer) as trainer:
        results = trainer.rollout_token_batch(work.draw_prompts(0), work.samples, work.params)
        rows = [
            TrainSequence.from_rollout(r.prompt_tokens, s) for r in results for s in r.sequences
        ]
        scored = torch.tensor(trainer.score_logprobs("actor", rows))[:, work.prompt_tokens :]
        trainer.train(rows, Loss(lambda batch: -batch.logprobs), mini_bs=None)
        driver = trainer._driver
        for parameter, moments in driver.local.learners["actor"].optimizer.moments.items():
            parameter.data = moments.tensors()["mean"].view_as(parameter).clone()
        gradients = {
            n: t.cpu() for n, t in stored_tensors(driver.local.model, driver.source.adapter)
        }
    sampled = torch.tensor([row.logprobs[work.prompt_tokens :] for row in rows])

    def theirs(dtype: torch.dtype) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        model = bench.theirs(work, dtype)
        tokens = torch.tensor([row.tokens for row in rows], device=bench.device)
        logits = model(tokens[:, :-1], logits_to_keep=work.new_tokens).logits.float()
        logprobs = logits.log_softmax(2).gather(2, tokens[:, work.prompt_tokens :, None])[..., 0]
        (-logprobs.sum()).backward()  # a sum's gradient is large enough for fp16
        each = {name: p.grad.float().cpu() / scored.numel() for name, p in model.named_parameters()}
        return logprobs.detach().cpu(), each

    (exact, exact_gradients), (usual, usual_gradients) = theirs(torch.float32), theirs(dtype)

    def worst(found: dict[str, torch.Tensor]) -> float:
        errors = [(found[n].cpu() - g).norm() / g.norm() for n, g in exact_gradients.items()]
        return float(torch.stack(errors).max())

    def furthest(logprobs: torch.Tensor) -> float:
        return float((logprobs - exact).abs().max())

    errors = {
        "sampled_logprobs": (furthest(sampled), furthest(usual)),
        "trained_logprobs": (furthest(scored), furthest(usual)),
        "gradients": (worst(gradients), worst(usual_gradients)),
    }
    wrong = [name for name, (ours, peer) in errors.items() if not ours < ERROR_ALLOWED * peer]
    figures: Figures = {f"{name}_error": ours for name, (ours, _) in errors.items()}
    figures["transformers_logprobs_error"] = furthest(usual)
    figures["transformers_gradients_error"] = errors["gradients"][1]
    return figures | ({"failure": f"too far from fp32: {', '.join(wrong)}"} if wrong else {})


def learning(bench: Bench) -> Figures:
    work = Work(TINY, 4, 8, 8, 8)
    with bench.ours(work, optimizer={"lr": 3e-3}) as trainer:
        steps = [our_step(bench.device, trainer, work, seed) for seed in range(30)]
    first, last = steps[0]["reward"], steps[-1]["reward"]
    gap = max(step["logprob_gap_max"] for step in steps)
    figures = {"first_reward": first, "last_reward": last, "logprob_gap_max": gap}
    return figures if first < 0.3 and last > 0.8 else figures | {"failure": "it did not learn"}


def decoding(bench: Bench) -> Figures:
    work = Work(TINY, 4, 1, 32, 16)
    if bench.device == "cuda":
        # It takes 256 sequences where they fit, with room for `transformers` to copy its cache.
        each = 1024 * bench.cached_bytes(Work(QWEN3_0_6B, 0, 0, 0, 0))
        batch = min(256, int(0.4 * torch.cuda.mem_get_info()[1] / each) // 16 * 16)
        work = Work(QWEN3_0_6B, batch, 1, 1024, 32)
    config = InferenceConfig(runtime={"device": bench.device}, max_running_prompts=work.prompts)
    with closing(Driver(bench.checkpoint(work.shape), config)) as driver:
        driver.start()
        engine, params = driver.engine, work.params.model_copy(update={"max_new_tokens": 200})
        for prompt in work.draw_prompts(0):
            engine.submit(prompt, params, streams=False)
        while sum(each.is_decoding for each in engine.scheduler.running) < work.prompts:
            engine.step()
            if not engine.busy:
                return {"failure": "the cache never held the whole batch"}
        engine.step(), engine.step()  # these record the step
        ours = bench.seconds(lambda: [engine.step() for _ in range(work.new_tokens)])
        kernels = top_kernels(bench, lambda: [engine.step() for _ in range(4)])
    model = bench.theirs(work)
    _, prefill, whole = (
        bench.seconds(their_rollout, model, work, 0, count) for count in (2, 1, 1 + work.new_tokens)
    )
    floor = bench.decode_floor(work, model.num_parameters())
    return {
        "sequences": work.prompts,
        "step_ms": 1e3 * ours / work.new_tokens,
        "transformers_step_ms": 1e3 * (whole - prefill) / work.new_tokens,
        "times_the_floor": ours / work.new_tokens / floor,
        "top_kernels": kernels,
    }


def stepping(bench: Bench) -> Figures:
    """Times a GRPO step. The first of each side compiles kernels, and is not counted."""
    work = Work(QWEN3_0_6B, 8, 8, 256, 256) if bench.device == "cuda" else Work(TINY, 2, 4, 16, 8)
    with bench.ours(work, optimizer={"lr": 1e-6, "grad_clip_norm": 1}) as trainer:
        steps: list[dict[str, float]] = []

        def step(seed: int) -> None:
            steps.append(our_step(bench.device, trainer, work, seed))

        ours = median([bench.seconds(step, seed) for seed in range(4)][1:])
        update = median(each["update_s"] for each in steps[1:])
        kernels = top_kernels(bench, lambda: step(4))
    model = bench.theirs(work)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    times = [bench.seconds(their_step, model, optimizer, work, seed) for seed in range(4)]
    theirs, flops = median(times[1:]), 6 * model.num_parameters() * steps[1]["computed_tokens"]
    return {
        "step_s": ours,
        "transformers_step_s": theirs,
        "times_as_fast": theirs / ours,
        "update_s": update,
        "update_share_of_peak": flops / update / bench.flops,
        "top_kernels": kernels,
    }


def capped(bench: Bench) -> Figures:
    """Takes LoRA GRPO steps on long rows, within the memory of a consumer's card."""
    work = Work(QWEN3_4B, 2, 4, 3584, 512) if bench.device == "cuda" else Work(TINY, 2, 4, 48, 16)
    return steps_within_the_cap(bench, work)


def qlora(bench: Bench) -> Figures:
    """Does the same for an 8B model in NF4, on rows of 32K tokens."""
    on_gpu = bench.device == "cuda"
    work = Work(LLAMA_8B, 1, 4, 32_512, 256) if on_gpu else Work(TINY, 1, 4, 48, 16)
    return steps_within_the_cap(bench, work, "nf4")


def steps_within_the_cap(bench: Bench, work: Work, quantize: str | None = None) -> Figures:
    on_gpu, trainer = bench.device == "cuda", bench.ours(work, quantize=quantize, lora={"rank": 16})
    if on_gpu:
        torch.cuda.empty_cache()
        share = min(1.0, MEMORY_CAP / torch.cuda.mem_get_info()[1])
        torch.cuda.set_per_process_memory_fraction(share)
        torch.cuda.reset_peak_memory_stats()
    with trainer:
        *_, last = (our_step(bench.device, trainer, work, seed) for seed in range(2))
    figures = {"step_s": last["step_e2e_time_s"], "computed_tokens": last["computed_tokens"]}
    figures |= {"peak_gb": torch.cuda.max_memory_reserved() / 1e9} if on_gpu else {}
    return figures if last["grad_norm"] > 0 else figures | {"failure": "LoRA got no gradient"}


def top_kernels(bench: Bench, work: Any) -> list[Figures]:
    """Profiles `work`, and returns the kernels that take longest."""
    on_gpu, kinds = bench.device == "cuda", torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profile:
        bench.seconds(work)
    found = [
        (each.self_device_time_total if on_gpu else each.self_cpu_time_total, each.key, each.count)
        for each in profile.key_averages()
    ]
    longest = sorted(found, reverse=True)[:20]
    return [{"name": name, "ms": time / 1e3, "calls": calls} for time, name, calls in longest]


if __name__ == "__main__":
    stage, device, scratch, result = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    run = globals().get(stage) or getattr(gpu_commands, stage)
    Path(result).write_text(json.dumps(run(Bench(device, Path(scratch)))))
