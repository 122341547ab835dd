"""Unsloth's side of each benchmark, which is TRL's with Unsloth's model."""

import os
from functools import partial
from typing import Any

os.environ |= {"UNSLOTH_FORCE_CPU": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}

from unsloth import FastLanguageModel  # isort: skip  # it patches TRL, so it comes first

import torch

import trl_side


def projections(model: torch.nn.Module) -> list[str]:
    """Returns what peft's "all-linear" would adapt."""
    linears = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    return sorted({name.rpartition(".")[2] for name in linears} - {"lm_head"})


def model_options(name: str, rank: int | None, common: dict[str, Any]) -> dict[str, Any]:
    given = common.pop("model_init_kwargs")
    model, tokenizer = FastLanguageModel.from_pretrained(
        name,
        dtype=getattr(torch, given["dtype"]),
        load_in_4bit="quantization_config" in given,
        full_finetuning=not rank,
        use_gradient_checkpointing=False,
        use_exact_model_name=True,
    )
    if rank:
        model = FastLanguageModel.get_peft_model(
            model, rank, projections(model), lora_alpha=16, use_gradient_checkpointing=False
        )
    return {"model": model, "processing_class": tokenizer}


grpo = partial(trl_side.grpo, load=model_options)
sft = partial(trl_side.sft, load=model_options)
dpo = partial(trl_side.dpo, load=model_options)
