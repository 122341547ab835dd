"""These are the Ling models that `transformers` lacks. They share no code with ours."""

import json
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import save_file


class NaiveLing2:
    """Ling 2.0 a token and an expert at a time."""

    settings = {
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

    def __init__(self, base):
        self.config = base | self.settings
        shapes = {
            "model.word_embeddings.weight": (600, 32),
            "lm_head.weight": (600, 32),
            "model.norm.weight": (32,),
        }
        for layer in range(self.config["num_hidden_layers"]):
            mlp, inner = ("mlp.shared_experts", 12) if layer else ("mlp", 48)
            own = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
            own |= {f"attention.{name}": shape for name, shape in self.mixer_shapes(layer).items()}
            own |= {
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
            shapes |= {f"model.layers.{layer}.mlp.{n}": s for n, s in sparse.items() if layer}
        draw = torch.Generator().manual_seed(0)
        self.w = {
            n: (0.2 * torch.randn(s, generator=draw) + ("norm" in n)).requires_grad_()
            for n, s in shapes.items()
        }

    def named_parameters(self):
        return self.w.items()

    def save(self, folder):
        tensors = {name: tensor.detach() for name, tensor in self.w.items()}
        for layer in range(1, self.config["num_hidden_layers"]):
            stem = f"model.layers.{layer}.mlp.experts"
            pairs = zip(
                tensors.pop(f"{stem}.gate_up_proj"), tensors.pop(f"{stem}.down_proj"), strict=True
            )
            for e, (both, down) in enumerate(pairs):
                tensors |= {
                    f"{stem}.{e}.{k}_proj.weight": t.clone()
                    for k, t in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True)
                }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))

    def __call__(self, ids):
        x = self.w["model.word_embeddings.weight"][ids[0]]
        for layer in range(self.config["num_hidden_layers"]):
            w = {
                n.removeprefix(f"model.layers.{layer}.").removesuffix(".weight"): t
                for n, t in self.w.items()
            }
            own = {n.removeprefix("attention."): t for n, t in w.items()}
            x = x + self.mix(self.norm(x, w["input_layernorm"]), own, layer) @ own["dense"].T
            y = self.norm(x, w["post_attention_layernorm"])
            mlp = "mlp.shared_experts" if layer else "mlp"
            x = x + self.mlp(y, *(w[f"{mlp}.{name}_proj"] for name in ("gate", "up", "down")))
            x = x + torch.stack([self.routed(token, w) for token in y]) if layer else x
        return SimpleNamespace(
            logits=(self.norm(x, self.w["model.norm.weight"]) @ self.w["lm_head.weight"].T)[None]
        )

    def mixer_shapes(self, layer):
        norms = {"query_layernorm": (8,), "key_layernorm": (8,)}
        return {"query_key_value": (64, 32), "dense": (32, 32)} | norms

    def mix(self, x, w, layer):
        q, k, v = (x @ w["query_key_value"].T).view(-1, 8, 8).split([4, 2, 2], 1)
        q = self.turn(self.norm(q, w["query_layernorm"]))
        k = self.turn(self.norm(k, w["key_layernorm"]))
        return torch.cat([self.attend(q[:, h], k[:, h // 2], v[:, h // 2]) for h in range(4)], 1)

    @staticmethod
    def attend(q, k, v):
        future = torch.full((len(q), len(q)), -torch.inf).triu(1)
        return (q @ k.T / q.shape[1] ** 0.5 + future).softmax(1) @ v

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


class NaiveRingLinear(NaiveLing2):
    """Layers 0 and 1 have lightning attention. Layer 2 ends their group, and 3 is left over."""

    settings = NaiveLing2.settings | {
        "architectures": ["BailingMoeLinearV2ForCausalLM"],
        "num_hidden_layers": 4,
        "layer_group_size": 3,
        "group_norm_size": 2,
        "linear_silu": True,
    }

    def mixer_shapes(self, layer):
        own = {"query_key_value": (96, 32), "g_proj": (32, 32), "g_norm": (32,)}
        return super().mixer_shapes(layer) | (own if layer < 2 else {})

    def mix(self, x, w, layer):
        if layer >= 2:
            return super().mix(x, w, layer)
        qkv = x @ w["query_key_value"].T
        q, k, v = (F.silu(qkv) if self.config["linear_silu"] else qkv).view(-1, 12, 8).chunk(3, 1)
        q = self.turn(self.norm(q, w["query_layernorm"]))
        k = self.turn(self.norm(k, w["key_layernorm"]))
        slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])  # ALiBi's, for four heads
        decay = (-slopes * (1 - layer / 3 + 1e-5)).exp()[:, None, None]
        state, outputs = torch.zeros(4, 8, 8), []
        for t in range(len(x)):
            state = decay * state + k[t, :, :, None] * v[t, :, None]
            outputs.append((q[t, :, None] @ state).view(2, 16) / 8**0.5)
        normed = self.norm(torch.stack(outputs), 1).flatten(1) * w["g_norm"]
        return normed * (x @ w["g_proj"].T).sigmoid()


class NaiveLing2_5(NaiveRingLinear):
    settings = NaiveRingLinear.settings | {
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "model_type": "bailing_hybrid",
        "linear_silu": False,
        **{"q_lora_rank": 10, "kv_lora_rank": 12},
        **{"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
    }

    def mixer_shapes(self, layer):
        queries = {"q_a_proj": (10, 32), "q_a_layernorm": (10,), "q_b_proj": (48, 10)}
        latents = {"kv_a_proj_with_mqa": (16, 32), "kv_a_layernorm": (12,), "kv_b_proj": (56, 12)}
        return super().mixer_shapes(layer) if layer < 2 else queries | latents | {"dense": (32, 24)}

    def mix(self, x, w, layer):
        if layer < 2:
            return super().mix(x, w, layer)
        q = (self.norm(x @ w["q_a_proj"].T, w["q_a_layernorm"]) @ w["q_b_proj"].T).view(-1, 4, 12)
        latent, shared = (x @ w["kv_a_proj_with_mqa"].T).split([12, 4], 1)
        k, v = (
            (self.norm(latent, w["kv_a_layernorm"]) @ w["kv_b_proj"].T)
            .view(-1, 4, 14)
            .split([8, 6], 2)
        )
        q = torch.cat([q[..., :8], self.turn(q[..., [8, 10, 9, 11]])], 2)
        k = torch.cat([k, self.turn(shared[:, None, [0, 2, 1, 3]]).expand(-1, 4, -1)], 2)
        return torch.cat([self.attend(q[:, h], k[:, h], v[:, h]) for h in range(4)], 1)


NAIVE = {"ling2": NaiveLing2, "ring-linear": NaiveRingLinear, "ling2.5": NaiveLing2_5}
