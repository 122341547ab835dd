"""Writes a random checkpoint of any size, in the memory of its largest tensor."""

import json
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

_POOL = 1 << 24  # every matrix is cut from this many values, since drawing billions takes minutes


def write(config: transformers.PreTrainedConfig, folder: Path, dtype: torch.dtype) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    pool, draw, files = (0.02 * torch.randn(_POOL)).to(dtype), random.Random(0), {}
    for number, (name, parameter) in enumerate(model.named_parameters()):
        values = torch.ones(parameter.shape, dtype=dtype)
        for stretch in values.view(-1).split(_POOL // 2) if values.ndim > 1 else ():
            stretch.copy_(pool[draw.randrange(_POOL // 2) :][: len(stretch)])
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: values}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
