"""This module makes a tiny random checkpoint of each other family, with every feature on."""

import copy
import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from areno.testing import perturb
from helpers import tiny
from helpers.naive_ling import NAIVE

SPECIALS = [
    *(
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|role_end|>",
        "<|image|>",
        "<|image>",
        "<image|>",
    ),
    *(
        "<|turn>",
        "<turn|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        '<|"|>',
        "<|channel>",
        "<channel|>",
    ),
    *("<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"),
    "<|video_pad|>",
]


def tokenizer():
    words = tiny.byte_tokenizer()
    words.add_special_tokens({"additional_special_tokens": SPECIALS, "bos_token": "<|im_start|>"})
    return words


ID = tokenizer().convert_tokens_to_ids
# The kit draws ids from the upper half, which has no special token.
BASE = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "eos_token_id": 0,
    "bos_token_id": None,
    "pad_token_id": 2,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN3_5 = BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 1,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
    },
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 20}
QWEN_VISION = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 4,
        "num_position_embeddings": 16,
        "initializer_range": 0.15,
    },
    "image_token_id": ID("<|image_pad|>"),
    "video_token_id": ID("<|video_pad|>"),
    "vision_start_token_id": ID("<|vision_start|>"),
    "vision_end_token_id": ID("<|vision_end|>"),
}
GEMMA = BASE | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 9,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 600,
}
GEMMA_E2B = GEMMA | {
    "hidden_size_per_layer_input": 6,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA_26B = GEMMA | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 12,
    "use_bidirectional_attention": "vision",
}
GEMMA_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 128,
    "initializer_range": 0.15,
}
GEMMA_MARKS = {
    "image_token_id": ID("<|image|>"),
    "boi_token_id": ID("<|image>"),
    "eoi_token_id": ID("<image|>"),
}
LING3 = BASE | {
    "num_hidden_layers": 3,
    "layer_group_size": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 12,
    "expert_swiglu_limit_list": [0, 0.4, 0],
    "share_expert_swiglu_limit_list": [0, 0, 0.5],
    "rope_theta": 50.0,
}
LING3_OTHER = LING3 | {
    "q_lora_rank": 10,
    "kda_safe_gate": False,
    "attention_bias": True,
    "rope_parameters": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
MINICPM = {
    "text_config": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "insert_layer_id": 0,
    "image_token_id": ID("<|image_pad|>"),
    "tie_word_embeddings": True,
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "patch_size": 2,
        "image_size": 32,
    },
}
LATENT = {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 12,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK = (
    BASE
    | LATENT
    | GROUPED
    | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 10,
        "rope_parameters": tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    }
)
NEMOTRON = (
    BASE
    | GROUPED
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "num_key_value_heads": 2,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 5,
        "n_groups": 2,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 20,
    }
)
NEMOTRON_OTHER = NEMOTRON | {
    "moe_latent_size": 14,
    "mlp_bias": True,
    "use_bias": True,
    "use_conv_bias": False,
    "time_step_limit": [0.1, 1.2],
}
QWEN_VL = BASE | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


LLAMA4 = BASE | {
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "moe_layers": [0, 2],
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_chunk_size": 13,
    "floor_scale": 20,
    "attn_scale": 0.5,
    "intermediate_size": 12,
    "intermediate_size_mlp": 40,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
QWEN3_NEXT = QWEN3_5_MOE | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
    "mlp_only_layers": [1],
    "norm_topk_prob": False,
}


def qwen_vl(text, **tower):
    return QWEN_VISION | {
        "text_config": text,
        "vision_config": QWEN_VISION["vision_config"] | tower,
    }


# The class, its settings, and its real template.
FAMILIES = {
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        BASE
        | EXPERTS
        | {
            "num_hidden_layers": 3,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "mlp_only_layers": [1],
        },
        "qwen3",
    ),
    "qwen3.5-text": ("Qwen3_5ForCausalLM", QWEN3_5, "qwen3_5_nothink"),
    "qwen3.5-moe-text": ("Qwen3_5MoeForCausalLM", QWEN3_5_MOE, "qwen3_5_think"),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        QWEN_VISION | {"text_config": QWEN3_5, "tie_word_embeddings": True},
        "qwen3_5_nothink",
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        QWEN_VISION | {"text_config": QWEN3_5_MOE},
        "qwen3_5_think",
    ),
    "gemma4-text": ("Gemma4ForCausalLM", GEMMA_26B | GEMMA_E2B, "gemma4_e2b"),
    "gemma4-e2b": (
        "Gemma4ForConditionalGeneration",
        GEMMA_MARKS
        | {"text_config": GEMMA_E2B, "vision_config": GEMMA_TOWER | {"use_clipped_linears": True}},
        "gemma4_e2b",
    ),
    "gemma4-26b": (
        "Gemma4ForConditionalGeneration",
        GEMMA_MARKS
        | {"text_config": GEMMA_26B, "vision_config": GEMMA_TOWER | {"standardize": True}},
        "gemma4_31b",
    ),
    "ling3": ("BailingHybridForCausalLM", LING3, "ling3"),
    "ling3-other": ("BailingHybridForCausalLM", LING3_OTHER, "ling3"),
    "ling2": (None, None, "ling2"),
    "ling2.5": (None, None, "ling2"),
    "ring-linear": (None, None, "ling2"),
    "deepseek": ("DeepseekV3ForCausalLM", DEEPSEEK, None),
    "deepseek-other": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        None,
    ),
    "nemotron": ("NemotronHForCausalLM", NEMOTRON, None),
    "nemotron-other": ("NemotronHForCausalLM", NEMOTRON_OTHER, None),
    "qwen3-sliding": ("Qwen3ForCausalLM", QWEN_VL | SLIDING | {"rope_parameters": None}, "qwen3"),
    "qwen3-moe-sliding": (
        "Qwen3MoeForCausalLM",
        QWEN_VL | SLIDING | EXPERTS | {"rope_parameters": None},
        "qwen3",
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        qwen_vl(QWEN_VL | SLIDING, depth=2, window_size=16, fullatt_block_indexes=[1]),
        "qwen3_5_nothink",
    ),
    "qwen3-vl": (
        "Qwen3VLForConditionalGeneration",
        qwen_vl(QWEN_VL, depth=2, deepstack_visual_indexes=[0, 1]),
        "qwen3_5_nothink",
    ),
    "qwen3-vl-moe": (
        "Qwen3VLMoeForConditionalGeneration",
        qwen_vl(QWEN_VL | EXPERTS | {"mlp_only_layers": [1]}, deepstack_visual_indexes=[0]),
        "qwen3_5_nothink",
    ),
    "qwen3-next": ("Qwen3NextForCausalLM", QWEN3_NEXT, "qwen3"),
    "llama4-text": ("Llama4ForCausalLM", LLAMA4, None),
    "minicpm": ("MiniCPMV4_6ForConditionalGeneration", MINICPM, "minicpmv4_6"),
}
PROCESSORS = {
    "qwen3.5": lambda: hf.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096}
    ),
    "gemma4": lambda: hf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70),
    "minicpm": lambda: hf.MiniCPMV4_6ImageProcessorPil(patch_size=2, scale_resolution=16),
}
PROCESSORS["qwen2.5"] = PROCESSORS["qwen3"] = PROCESSORS["qwen3.5"]


def save(folder, name, published=True):
    kind, settings, _ = FAMILIES[name]
    torch.manual_seed(0)
    if kind is None:
        NAIVE[name](BASE).save(folder)
    else:
        kind = getattr(hf, kind)
        model = perturb(kind(kind.config_class(**copy.deepcopy(settings))))
        model.save_pretrained(folder, save_original_format=published)
        if "vision_config" in settings:
            PROCESSORS[name.split("-")[0]]().save_pretrained(folder)
    # As the published ones have, for multi-token prediction.
    tensors = load_file(folder / "model.safetensors") | {
        "mtp.norm.weight": torch.randn(3).bfloat16()
    }
    save_file(
        {k: t.clone() for k, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    tokenizer().save_pretrained(folder)
    return folder


def with_real_template(source, folder, name, shared):
    shutil.copytree(source, folder)
    shutil.copy(
        shared / f"chat_templates/{FAMILIES[name][2]}.jinja", folder / "chat_template.jinja"
    )
    ends = {
        "gemma4": ["<turn|>", "<|tool_response>"],
        "ling3": ["<|role_end|>"],
        "ling2": ["<|role_end|>"],
    }
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": ID(ends.get(name.split("-")[0], ["<|im_end|>"]))})
    )
    return folder
