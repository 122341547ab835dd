"""TRL's side of the GRPO benchmark."""

import tempfile
import time
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import grpo_work as work

PAGE_TOKENS = 32
LONGEST_PROMPT = 192


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def hash_reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [work.score(messages[0]["content"]) for messages in completions]


def run(questions: list[str], micro_batch: int, continuous: bool) -> dict[str, list[float]]:
    rows = work.PROMPTS * work.SAMPLES
    cache = {
        "page_size": PAGE_TOKENS,
        "num_blocks": rows * (LONGEST_PROMPT + work.NEW_TOKENS) // PAGE_TOKENS,
        "max_batch_tokens": 512,
        "max_requests_per_batch": rows,
    }
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            use_transformers_continuous_batching=continuous,
            transformers_continuous_batching_config=cache if continuous else None,
            num_generations=work.SAMPLES,
            max_completion_length=work.NEW_TOKENS,
            temperature=1.0,
            beta=0.0,
            learning_rate=work.LR,
            optim="adamw_torch_fused",
            max_steps=len(questions) // work.PROMPTS,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        chats = [{"prompt": [{"role": "user", "content": text}]} for text in questions]
        trainer = GRPOTrainer(
            work.MODEL, hash_reward, config, Dataset.from_list(chats), callbacks=[timer]
        )
        trainer.train()
    key = "completions/mean_length"
    tokens = [log[key] * rows for log in trainer.state.log_history if key in log]
    return {"seconds": timer.seconds, "generated_tokens": tokens}
