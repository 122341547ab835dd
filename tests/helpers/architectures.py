"""This module shrinks any architecture of `transformers` by one recipe, and tries it."""

import copy
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from areno import testing
from areno.api import ArenoError
from areno.checkpoint.build import build_skeleton, load_model
from areno.checkpoint.source import Source
from areno.distributed.group import Group
from helpers import families

CLASSES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
)
_DEPTH = "num_hidden_layers|n_layers?|num_layers|depth|(en|de)coder_layers"
# A number in a config takes the value of the first pattern that matches its key.
_SIZES = {
    ".*vocab_size.*": 600,
    _DEPTH: 2,
    "(out_)?hidden_size|d_model|n_embd|embed(ding)?_(dim|size)|word_embed_proj_dim": 64,
    "num_(global_)?key_value_heads": 2,
    "num_(attention_)?heads|n_heads?|(en|de)coder_attention_heads": 4,
    "(global_|v_|qk_)?head_dim|kv_channels": 16,
    "qk_(nope|rope)_head_dim|rotary_dim": 8,
    "(q|kv)_lora_rank|hidden_size_per_layer_input": 12,
    ".*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|dff).*": 48,
    "num_experts_per_tok|moe_(top_?)?k|top_k_experts": 2,
    "(moe_)?num_(local_)?experts|n_routed_experts": 6,
    "n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    "num_kv_shared_layers|num_nextn_predict_layers": 0,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_ssm": 128,
    "mamba_d_state": 6,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
    "sliding_window": 9,
    "attention_chunk_size": 16,
    "(original_)?max_position_embeddings|n_positions": 512,
    "initializer_range|init_std": 0.1,
    "attn_logit_softcapping|final_logit_softcapping": 2.0,
}
_NEEDED = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
}
_MOST_PARAMETERS = 20e6
# These hybrids' default configs have only one kind of layer, or none of their multipliers.
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"], "logits_scaling": 3.0},
    "Lfm2ForCausalLM": _CONVOLVING | {"block_multiple_of": 8},
    "FalconH1ForCausalLM": {"ssm_multipliers": [0.5, 0.7, 1.2, 0.9, 1.5], "mamba_rms_norm": True},
}
_CHANGES = HYBRIDS | {
    "Lfm2MoeForCausalLM": _CONVOLVING,
    "BambaForCausalLM": {"attn_layer_indices": [1]},
}


def _shrunk(settings, ids):
    depth = next((v for k, v in settings.items() if re.fullmatch(_DEPTH, str(k))), None)
    found = {}
    for key, value in settings.items():
        size = next((v for pattern, v in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = _shrunk(value, ids)
        elif re.search("token_(id|index)$", str(key)) and value is not None:
            value = next(ids)  # the kit avoids the low ids
        elif isinstance(value, list) and len(value) == depth:  # it keeps two kinds of layer
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif size is not None and type(value) in (int, float) and value:
            value = size
        elif value is None and key in _NEEDED:
            value = _NEEDED[key]
        elif key == "is_decoder":
            value = True
        found[key] = value
    if "rope_theta" in (rope := (found.get("text_config") or {}).get("rope_parameters") or {}):
        rope["mrope_section"] = (
            [2, 3, 3] if rope.get("partial_rotary_factor", 1) == 1 else [1, 1, 2]
        )
    if "kv_lora_rank" in found:
        found |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in found else {})
    return found


def save(folder, name, **changes):
    """Saves a tiny random model of the class `name`. It raises if the recipe does not suit it."""
    kind = getattr(transformers, name)
    settings = _shrunk(kind.config_class().to_dict(), itertools.count(3))
    settings |= _CHANGES.get(name, {}) | changes
    with torch.device("meta"):
        size = kind(kind.config_class.from_dict(copy.deepcopy(settings))).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"It still has {size} parameters.")
    torch.manual_seed(0)
    model = testing.perturb(kind(kind.config_class.from_dict(settings))).eval()
    if not model.config.is_encoder_decoder:
        assert (
            model(input_ids=torch.arange(200, 220)[None], use_cache=False).logits.isfinite().all()
        )
    model.save_pretrained(folder)
    families.tokenizer().save_pretrained(folder)
    return folder


def can_split(folder):
    try:
        return bool(build_skeleton(Source(folder), Group(2, 0)))
    except ArenoError:
        return False


def refusal(folder, impl="auto"):
    """Returns why the checkpoint is refused at load, or None."""
    try:
        load_model(Source(folder, model_impl=impl))
    except ArenoError as error:
        return str(error)
    return None
