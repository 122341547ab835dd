"""This module makes a tiny random checkpoint of each other family, with every feature on."""

import copy
import json
import shutil
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

from areno.testing import perturb
from helpers import tiny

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
    "minicpm": ("MiniCPMV4_6ForConditionalGeneration", MINICPM, "minicpmv4_6"),
}
PROCESSORS = {
    "qwen3.5": lambda: hf.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096}
    ),
    "gemma4": lambda: hf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70),
    "minicpm": lambda: hf.MiniCPMV4_6ImageProcessorPil(patch_size=2, scale_resolution=16),
}


def save(folder, name, published=True):
    kind, settings, _ = FAMILIES[name]
    torch.manual_seed(0)
    if kind is None:
        NaiveLing2().save(folder)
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


class NaiveLing2:
    """Ling 2.0 a token and an expert at a time, sharing no code with ours."""

    config = BASE | {
        "architectures": ["BailingMoeV2ForCausalLM"],
        "model_type": "bailing_moe",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "partial_rotary_factor": 0.5,
        "rope_theta": 50.0,
        "use_qkv_bias": False,
        "use_bias": False,
        "use_qk_norm": True,
        "tie_word_embeddings": False,
        "first_k_dense_replace": 1,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "num_shared_experts": 1,
        "moe_intermediate_size": 12,
        "routed_scaling_factor": 2.5,
    }

    def __init__(self):
        shapes = {
            "model.word_embeddings.weight": (600, 32),
            "lm_head.weight": (600, 32),
            "model.norm.weight": (32,),
        }
        for layer, (mlp, inner) in enumerate([("mlp", 48), ("mlp.shared_experts", 12)]):
            own = {
                "input_layernorm": (32,),
                "post_attention_layernorm": (32,),
                "attention.query_key_value": (64, 32),
                "attention.dense": (32, 32),
            }
            own |= {
                "attention.query_layernorm": (8,),
                "attention.key_layernorm": (8,),
                f"{mlp}.gate_proj": (inner, 32),
                f"{mlp}.up_proj": (inner, 32),
                f"{mlp}.down_proj": (32, inner),
            }
            shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
        sparse = {
            "gate.weight": (8, 32),
            "gate.expert_bias": (8,),
            "experts.gate_up_proj": (8, 24, 32),
            "experts.down_proj": (8, 32, 12),
        }
        shapes |= {f"model.layers.1.mlp.{name}": shape for name, shape in sparse.items()}
        draw = torch.Generator().manual_seed(0)
        self.w = {
            n: (0.2 * torch.randn(s, generator=draw) + ("norm" in n)).requires_grad_()
            for n, s in shapes.items()
        }

    def named_parameters(self):
        return self.w.items()

    def save(self, folder):
        tensors = {name: tensor.detach() for name, tensor in self.w.items()}
        stem = "model.layers.1.mlp.experts"
        for e, (both, down) in enumerate(
            zip(tensors.pop(f"{stem}.gate_up_proj"), tensors.pop(f"{stem}.down_proj"), strict=True)
        ):
            tensors |= {
                f"{stem}.{e}.{k}_proj.weight": t.clone()
                for k, t in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True)
            }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))

    def __call__(self, ids):
        x = self.w["model.word_embeddings.weight"][ids[0]]
        for layer in range(2):
            w = {
                n.removeprefix(f"model.layers.{layer}.").removesuffix(".weight"): t
                for n, t in self.w.items()
            }
            q, k, v = (
                (self.norm(x, w["input_layernorm"]) @ w["attention.query_key_value"].T)
                .view(-1, 8, 8)
                .split([4, 2, 2], 1)
            )
            q = self.turn(self.norm(q, w["attention.query_layernorm"]))
            k = self.turn(self.norm(k, w["attention.key_layernorm"]))
            future = torch.full((len(x), len(x)), -torch.inf).triu(1)
            heads = [
                (q[:, h] @ k[:, h // 2].T / 8**0.5 + future).softmax(1) @ v[:, h // 2]
                for h in range(4)
            ]
            x = x + torch.cat(heads, 1) @ w["attention.dense"].T
            y = self.norm(x, w["post_attention_layernorm"])
            mlp = ["mlp", "mlp.shared_experts"][layer]
            x = x + self.mlp(y, *(w[f"{mlp}.{name}_proj"] for name in ("gate", "up", "down")))
            x = x + torch.stack([self.routed(token, w) for token in y]) if layer else x
        return SimpleNamespace(
            logits=(self.norm(x, self.w["model.norm.weight"]) @ self.w["lm_head.weight"].T)[None]
        )

    def routed(self, x, w):
        scores = (w["mlp.gate"] @ x).sigmoid()
        biased = (scores + w["mlp.gate.expert_bias"]).tolist()
        groups = sorted(range(4), key=lambda g: biased[2 * g] + biased[2 * g + 1])[-2:]
        chosen = sorted((e for e in range(8) if e // 2 in groups), key=biased.__getitem__)[-3:]
        outputs = (
            scores[e]
            * self.mlp(x, *w["mlp.experts.gate_up_proj"][e].chunk(2), w["mlp.experts.down_proj"][e])
            for e in chosen
        )
        return 2.5 * sum(outputs) / scores[chosen].sum()

    @staticmethod
    def mlp(x, gate, up, down):
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    @staticmethod
    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight

    @staticmethod
    def turn(x):
        angles = torch.arange(len(x))[:, None, None] * 50.0 ** -torch.tensor([0, 0.5])
        turned = torch.complex(x[..., :2], x[..., 2:4]) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.cat([turned.real, turned.imag, x[..., 4:]], -1)
