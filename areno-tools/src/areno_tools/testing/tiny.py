"""Small random checkpoints for tests."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn

_TINY = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def perturb(model: nn.Module, seed: int = 0) -> nn.Module:
    """Moves norms, biases, gates and routers off their defaults, which would hide a missing one."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        is_plain = tensor.ndim == 1 or (tensor.ndim and not tensor.any())
        if is_plain and tensor.is_floating_point():
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
    return model


def tiny_checkpoint(folder: Path, model_type: str, **settings: Any) -> Path:
    """Saves a small random `transformers` model, with a tokenizer of bytes and a chat template.

    `settings` go into its config.
    """
    names = ["<end>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(names[:2])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=names[0], chat_template=_TEMPLATE
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, **_TINY | settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        perturb(model := transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    if "architectures" in settings:  # saving has put the class's own name there
        saved = json.loads((path := Path(folder, "config.json")).read_bytes())
        path.write_text(json.dumps(saved | {"architectures": settings["architectures"]}))
    return Path(folder)
