"""Hollow checkpoints: published models' shapes, with zeros for weights, in sparse files."""

import json
import struct
from pathlib import Path

import torch
import transformers as hf

from helpers import families

_SHARD_BYTES = 300e6
_TOKENIZER = families.tokenizer()
_IDS = {"eos_token_id": _TOKENIZER.eos_token_id, "bos_token_id": None, "pad_token_id": 2}
# A cut model keeps its widths, so that its kernels are the published model's.
_CUT = _IDS | {"num_hidden_layers": 2, "vocab_size": 8192}
_QWEN3_0_6B = _IDS | {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
_QWEN3_8B = _QWEN3_0_6B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
_DENSE = _QWEN3_0_6B | _CUT
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_5_0_8B = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
_GEMMA4_E2B = _CUT | {
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_key_value_heads": 1,
    "vocab_size_per_layer_input": _CUT["vocab_size"],
    "final_logit_softcapping": 30.0,
}
_CLIP_LARGE = {
    "model_type": "clip_vision_model",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 14,
}
CONFIGS = {
    "qwen3-0.6b": hf.Qwen3Config(**_QWEN3_0_6B),
    "qwen3-8b": hf.Qwen3Config(**_QWEN3_8B),
    "dense": hf.Qwen3Config(**_DENSE),
    "moe": hf.Qwen3MoeConfig(**_DENSE, **_EXPERTS),
    "recurrent": hf.Qwen3_5TextConfig(**_QWEN3_5_0_8B),
    "fallback": hf.Olmo2Config(**_DENSE),
    # Qwen's towers cannot run here, as they take shapes from the values of tensors on the device.
    "vision": hf.Gemma4Config(
        text_config=_GEMMA4_E2B, vision_config={"num_hidden_layers": 2}, **families.GEMMA_MARKS
    ),
    "fallback-vision": hf.LlavaConfig(
        text_config=hf.LlamaConfig(**_DENSE),
        vision_config=_CLIP_LARGE,
        image_token_id=families.ID("<image>"),
        tie_word_embeddings=True,
    ),
}
_IMAGE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(name: str, folder: Path) -> Path:
    config = CONFIGS[name]
    sees = hasattr(config, "vision_config")
    kind = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    files = {}
    for number, shard in enumerate(_shards(model)):
        _write_zeros(shard, path := folder / f"model-{number:05}.safetensors")
        files |= dict.fromkeys(shard, path.name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for part in _image_processors(config) if sees else [_TOKENIZER]:
        part.save_pretrained(folder)
    return folder


def _shards(model: torch.nn.Module) -> list[dict[str, torch.Size]]:
    shards: list[dict[str, torch.Size]] = [{}]
    stored = model.state_dict().keys()  # it lacks the buffers that are not saved
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    for name, parameter in (*model.named_parameters(), *buffers):
        if sum(2 * shape.numel() for shape in shards[-1].values()) > _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = parameter.shape
    return shards


def _write_zeros(shapes: dict[str, torch.Size], path: Path) -> None:
    """Writes a safetensors header, and leaves a hole in the file for the tensors."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": "BF16", "shape": [*shape], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def _image_processors(config: hf.PreTrainedConfig) -> list:
    tokenizer = families.tokenizer()
    placeholder = tokenizer.convert_ids_to_tokens(config.image_token_id)
    tokenizer.chat_template = _IMAGE_TEMPLATE.replace("IMAGE", placeholder)
    if isinstance(config, hf.Gemma4Config):
        return [tokenizer, hf.Gemma4ImageProcessorPil()]
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )
    return [processor]
