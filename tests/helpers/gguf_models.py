"""This module makes a tiny random checkpoint of each family that is written as GGUF."""

import copy
from functools import partial

import torch
import transformers

from areno.testing import perturb
from helpers import families, tiny
from helpers.gguf_tokenizers import byte_level, sentencepiece

BASE = {
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
THETA = {"rope_type": "default", "rope_theta": 50.0}
PLAIN_ROPE = BASE | {"rope_parameters": THETA}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_MOE = PLAIN_ROPE | EXPERTS | {"head_dim": 32, "norm_topk_prob": True}
QWEN35 = BASE | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": THETA | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64}
QWEN_TOWER = {"vision_config": families.QWEN_VISION["vision_config"] | {"out_hidden_size": 64}}
GEMMA = BASE | {"head_dim": 32, "sliding_window": 9}
GEMMA2 = GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 7,
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 50.0, "factor": 8.0},
    },
}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": BASE["vocab_size"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
        "full_attention": THETA | {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    },
}
GEMMA4_E2B = GEMMA4 | {
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_26B = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
TOWER |= {"num_attention_heads": 2, "patch_size": 14}
MISTRAL = PLAIN_ROPE | {"head_dim": 32, "sliding_window": None}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 64.0, "mscale": 1.0}
YARN |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}
MINISTRAL3 = MISTRAL | {"rope_parameters": YARN}
GRANITE = PLAIN_ROPE | {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}

llama3, qwen2 = partial(byte_level, "llama-bpe", True), partial(byte_level, "qwen2")
qwen35, tekken = partial(byte_level, "qwen35"), partial(byte_level, "tekken", True)
dbrx, gemma = partial(byte_level, "dbrx"), partial(sentencepiece, "Gemma")
mistral = partial(sentencepiece, "Llama")
BIASES = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "llama": ("LlamaForCausalLM", BASE | BIASES | {"rope_parameters": tiny.LLAMA3}, llama3),
    "qwen2": ("Qwen2ForCausalLM", PLAIN_ROPE, qwen2),
    "qwen3": ("Qwen3ForCausalLM", PLAIN_ROPE | {"head_dim": 32}, qwen2),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN3_MOE, qwen2),
    "qwen3.5": ("Qwen3_5ForCausalLM", QWEN35, qwen35),
    "qwen3.5-vision": (
        "Qwen3_5ForConditionalGeneration",
        QWEN_TOWER | {"text_config": QWEN35, "tie_word_embeddings": True},
        qwen35,
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        QWEN_TOWER | {"text_config": QWEN35_MOE},
        qwen35,
    ),
    "gemma2": ("Gemma2ForCausalLM", GEMMA2 | {"query_pre_attn_scalar": 20}, gemma),
    "gemma3": ("Gemma3ForCausalLM", GEMMA3, gemma),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3, "vision_config": TOWER, "mm_tokens_per_image": 4},
        gemma,
    ),
    "gemma4-e2b": ("Gemma4ForCausalLM", GEMMA4_E2B, gemma),
    "gemma4-26b": (
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4_26B, "vision_config": families.GEMMA_TOWER},
        gemma,
    ),
    "mistral": ("MistralForCausalLM", MISTRAL, mistral),
    "ministral": ("MinistralForCausalLM", MISTRAL | {"sliding_window": 1024}, tekken),
    "mistral-small": (
        "Mistral3ForConditionalGeneration",
        {"text_config": MISTRAL | {"model_type": "mistral"}, "vision_config": TOWER}
        | {"tie_word_embeddings": False},
        tekken,
    ),
    "ministral3": ("Ministral3ForCausalLM", MINISTRAL3, tekken),
    "granite3": ("GraniteForCausalLM", GRANITE, dbrx),
    "granite4": ("GraniteMoeHybridForCausalLM", GRANITE4, dbrx),
    "smollm3": ("SmolLM3ForCausalLM", PLAIN_ROPE | {"num_hidden_layers": 5}, llama3),
}


def save(name, published=True, tokenizer=None, **changes):
    """Saves to the folder `model`, and returns the tokenizer as it loads from there."""
    architecture, settings, usual_tokenizer = MODELS[name]
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = perturb(kind(kind.config_class(**copy.deepcopy(settings | changes))))
    # A state that decays at once hides faults, and leaves only noise for the norm after it.
    for key, parameter in model.named_parameters():
        parameter.data -= 4 * key.endswith("A_log")
    model.save_pretrained("model", save_original_format=published)
    (tokenizer or usual_tokenizer()).save_pretrained("model")
    return transformers.AutoTokenizer.from_pretrained("model")
