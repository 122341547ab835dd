"""Each layer of Nemotron-H has one part: Mamba-2, attention with no RoPE, an MLP or experts."""

import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import NemotronHConfig

from areno.plugin import (
    ArenoError,
    Attention,
    Cache,
    Decoder,
    DecoderConfig,
    Experts,
    Forest,
    Group,
    Linear,
    Mixer,
    ModelAdapter,
    Place,
    Splittable,
)
from areno_models_deepseek.experts import GroupedRouter
from areno_models_nemotron.mamba import Mamba2

_MIXER = "model.layers.{}.mixer"
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


class MLP(Splittable):
    is_batch_invariant = True

    def __init__(self, hf: Any, inner_size: int) -> None:
        super().__init__()
        self.up_proj = Linear(hf.hidden_size, inner_size, bias=hf.mlp_bias)
        self.down_proj = Linear(inner_size, hf.hidden_size, bias=hf.mlp_bias)

    def can_split(self, ranks: int) -> bool:
        return ranks <= len(self.up_proj.weight)

    def split(self, tp: Group) -> None:
        self.up_proj.split_outputs(tp, tp.cut(len(self.up_proj.weight)))
        self.down_proj.split_inputs(tp)

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return self.down_proj(squared_relu(self.up_proj(x)))


class MoE(Mixer):
    """The routed experts may work in a space that is smaller than the hidden size."""

    can_replay = is_batch_invariant = True

    def __init__(self, hf: Any) -> None:
        super().__init__()
        size, latent = hf.hidden_size, hf.moe_latent_size
        counts = hf.n_routed_experts, hf.num_experts_per_tok, hf.n_group, hf.topk_group
        router = GroupedRouter(size, *counts, hf.norm_topk_prob, hf.routed_scaling_factor)
        self.experts = Experts(
            router, hf.moe_intermediate_size, squared_relu, is_gated=False, size=latent
        )
        self.shared_experts = MLP(hf, hf.moe_shared_expert_intermediate_size)
        self.fc1_latent_proj = Linear(size, latent, bias=hf.mlp_bias) if latent else nn.Identity()
        self.fc2_latent_proj = Linear(latent, size, bias=hf.mlp_bias) if latent else nn.Identity()

    def can_split(self, ranks: int) -> bool:
        return True

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        routed = self.experts(self.fc1_latent_proj(x), forest, cache, routed_by=x)
        return self.fc2_latent_proj(routed) + self.shared_experts(x)


class Layer(nn.Module):
    is_batch_invariant = True

    def __init__(self, shape: DecoderConfig, mixer: nn.Module) -> None:
        super().__init__()
        self.norm, self.mixer = shape.norm(), mixer

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        return x + self.mixer(self.norm(x), forest, cache)


class NemotronH(ModelAdapter):
    weight_names = {
        "embedding": "model.embeddings",
        "layers.{}": "model.layers.{}",
        "layers.{}.mixer.in_proj": (f"{_MIXER}.in_proj",) * 5,
        "layers.{}.mixer.qkv": tuple(f"{_MIXER}.{part}_proj" for part in "qkv"),
        "layers.{}.mixer.out": f"{_MIXER}.o_proj",
        "layers.{}.mixer.experts.router": f"{_MIXER}.gate",
        "layers.{}.mixer.experts.router.expert_bias": f"{_MIXER}.gate.e_score_correction_bias",
        "norm": "model.norm_f",
        "head": "lm_head",
        "score": "score",
    }

    def build(self, config: dict[str, Any]) -> Decoder:
        hf: Any = NemotronHConfig.from_dict(config)
        if hf.mlp_hidden_act != "relu2":
            raise ArenoError(f"mlp_hidden_act '{hf.mlp_hidden_act}' is not supported; relu2 is.")
        sizes = hf.vocab_size, hf.hidden_size, hf.layer_norm_epsilon, hf.max_position_embeddings
        shape = DecoderConfig(*sizes, hf.tie_word_embeddings)
        heads = hf.num_attention_heads, hf.num_key_value_heads, hf.head_dim
        parts: dict[str, Callable[[], nn.Module]] = {
            "linear_attention": lambda: Mamba2(hf),
            "full_attention": lambda: Attention(hf.hidden_size, *heads, rotary=None),
            "mlp": lambda: MLP(hf, hf.intermediate_size),
            "moe": lambda: MoE(hf),
        }
        return Decoder(shape, (Layer(shape, parts[kind]()) for kind in hf.layers_block_type))

    def locate(self, stored_name: str) -> Place:
        name = re.sub(r"^backbone\.", "model.", stored_name).replace(".embedding.", ".embeddings.")
        expert = _ONE_EXPERT.fullmatch(name)
        return Place(f"{expert[1]}.{expert[3]}", int(expert[2])) if expert else Place(name)


NEMOTRON_H = NemotronH()
