"""TRL's side of each benchmark."""

import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, BitsAndBytesConfig, TrainerCallback

from grpo_work import LR, Work, score
from harness import Result, TrlSettings

PAGE_TOKENS = 32
_IN_ORDER = {"train_sampling_strategy": "sequential"}


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def hash_reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [score(messages[0]["content"]) for messages in completions]


def lora_config(rank: int | None) -> LoraConfig | None:
    settings = {"lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(r=rank, **settings) if rank else None


def model_options(name: str, rank: int | None, common: dict[str, Any]) -> dict[str, Any]:
    """Returns what tells a trainer its model. It may take the loader's settings out of `common`."""
    return {"model": name, "peft_config": lora_config(rank)}


def timed(
    build: Callable[[dict[str, Any]], Any], batch: int, steps: int, settings: TrlSettings
) -> Any:
    """Trains what `build` makes of the fastest common settings; gives the times and the log."""
    timer, precision, micro_batch = StepTimer(), settings.precision, settings.micro_batch
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(
            {
                "output_dir": folder,
                "model_init_kwargs": {
                    "dtype": "bfloat16" if precision == "bfloat16" else "float32",
                    "attn_implementation": settings.attention,
                },
                "use_cpu": True,
                "bf16": precision == "mixed",
                "gradient_checkpointing": False,
                "per_device_train_batch_size": micro_batch,
                "gradient_accumulation_steps": batch // micro_batch,
                "learning_rate": LR,
                "optim": "adamw_torch_fused",
                "max_steps": steps,
                "logging_steps": 1,
                "save_strategy": "no",
                "report_to": "none",
                "disable_tqdm": True,
            }
        )
        trainer.callback_handler.callbacks.insert(0, timer)  # no other callback's work is timed
        trainer.train()
    return timer.seconds, trainer.state.log_history[:steps]


def grpo(
    work: Work, questions: list[str], settings: TrlSettings, load: Any = model_options
) -> Result:
    rows = work.prompts * work.samples
    longest = max(map(len, AutoTokenizer.from_pretrained(work.model)(questions).input_ids))
    longest += 2 * PAGE_TOKENS  # for the template
    cache = {
        "page_size": PAGE_TOKENS,
        "num_blocks": rows * (longest + work.new_tokens) // PAGE_TOKENS,
        "max_batch_tokens": 512,
        "max_requests_per_batch": rows,
    }
    chats = [{"prompt": [{"role": "user", "content": text}]} for text in questions]

    def build(common: dict[str, Any]) -> Any:
        if work.is_quantized:
            products = "float32" if settings.precision == "float32" else "bfloat16"
            nf4 = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=products
            )
            common["model_init_kwargs"] |= {"quantization_config": nf4, "device_map": "cpu"}
        model = load(work.model, work.lora_rank, common)
        config = trl.GRPOConfig(
            use_transformers_continuous_batching=settings.continuous,
            transformers_continuous_batching_config=cache if settings.continuous else None,
            num_generations=work.samples,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens} if work.is_full_length else None,
            temperature=1.0,
            beta=0.0,
            router_aux_loss_coef=0.0,  # granite's config has one, though it has no experts
            shuffle_dataset=False,
            **common,
        )
        dataset = Dataset.from_list(chats)
        return trl.GRPOTrainer(
            reward_funcs=hash_reward, args=config, train_dataset=dataset, **model
        )

    seconds, logs = timed(build, rows, len(questions) // work.prompts, settings)
    return {"seconds": seconds, "tokens": [log["completions/mean_length"] * rows for log in logs]}


def sft(
    model: str,
    rank: int | None,
    rows: list[dict[str, Any]],
    batch: int,
    settings: TrlSettings,
    load: Any = model_options,
) -> Result:
    def build(common: dict[str, Any]) -> Any:
        loaded = load(model, rank, common)
        config = trl.SFTConfig(padding_free=settings.packed, max_length=None, **_IN_ORDER, **common)
        dataset = Dataset.from_list(rows)
        return trl.SFTTrainer(args=config, train_dataset=dataset, **loaded)

    return _offline(*timed(build, batch, len(rows) // batch, settings))


def dpo(
    model: str,
    rank: int | None,
    rows: list[dict[str, Any]],
    batch: int,
    settings: TrlSettings,
    load: Any = model_options,
) -> Result:
    def build(common: dict[str, Any]) -> Any:
        loaded = load(model, rank, common)
        config = trl.DPOConfig(padding_free=settings.packed, **_IN_ORDER, **common)
        dataset = Dataset.from_list(rows)
        return trl.DPOTrainer(args=config, train_dataset=dataset, **loaded)

    return _offline(*timed(build, batch, len(rows) // batch, settings))


def _offline(seconds: list[float], logs: list[dict[str, Any]]) -> Result:
    so_far = [0, *(log["num_tokens"] for log in logs)]
    return {"seconds": seconds, "tokens": [after - before for before, after in pairwise(so_far)]}
