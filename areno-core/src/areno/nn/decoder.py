"""The decoder-only language model. Its forward pass serves prefill, decode and training."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from areno import ops
from areno.errors import ArenoError
from areno.forest import Forest
from areno.nn.cache import Cache, Mixer
from areno.nn.layers import Embedding, Linear, RMSNorm
from areno.nn.sharding import split_layers
from areno.parallel.group import ALONE, Cut, Group
from areno.sequences import TrainSequence


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    context_len: int
    tied_head: bool


class Block(nn.Module):
    """A mixer and an MLP, each behind a norm and around a residual."""

    def __init__(self, config: DecoderConfig, mixer: Mixer, mlp: nn.Module) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mixer = mixer
        self.mlp_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = mlp

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), forest, cache)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.config = config
        # Tensors of the checkpoint that we do not run. They still belong in its exports.
        self.unused_tensors: dict[str, Tensor] = {}
        self.embedding = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.head = None if config.tied_head else Linear(config.hidden_size, config.vocab_size)
        self.score: Linear | None = None
        self.tp = ALONE
        self.vocabulary = Cut(1, 0, config.vocab_size, config.vocab_size)  # this rank's logits

    def split(self, tp: Group, name: str) -> None:
        """Keeps this rank's part of a model that is still on the meta device."""
        split_layers(self.layers, tp, name)
        rows = tp.cut(self.config.vocab_size)
        self.tp, self.vocabulary = tp, replace(rows, dim=1)
        self.embedding.split(tp, rows)
        if self.head:
            self.head.split_outputs(tp, rows)

    def swap_head_for_score(self) -> None:
        """Makes this a critic or a reward model, which gives one number for each token."""
        self.head = None
        self.score = Linear(self.config.hidden_size, 1).to(self.norm.weight.device)

    def forward(
        self, forest: Forest, cache: Cache | None = None, *, recompute: bool = False
    ) -> Tensor:
        """Hidden states [tokens, hidden]. `recompute` keeps only each layer's input."""
        x = self.embedding(forest.tokens)
        for layer in self.layers:
            if recompute:
                x = checkpoint(layer, x, forest, cache, use_reentrant=False)
            else:
                x = layer(x, forest, cache)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, this rank's vocabulary]. Callers pass only rows they read."""
        return ops.linear(self.tp.fan_out(hidden), (self.head or self.embedding).weight)

    def whole_logits(self, logits: Tensor) -> Tensor:
        """[rows, vocab], from every rank's. No gradient passes."""
        return (
            self.tp.added(logits.detach(), self.vocabulary) if self.tp.size > 1 else logits.detach()
        )

    def check_row(self, row: TrainSequence) -> None:
        for start, end in row.spans:
            self.check_tokens(row.tokens[start:end])

    def check_tokens(self, tokens: Sequence[int]) -> None:
        """Kernels index by token id unchecked, so every id from outside passes here first."""
        if len(tokens) > self.config.context_len:
            raise ArenoError(
                f"A sequence has {len(tokens)} tokens; the model takes {self.config.context_len}."
            )
        for token in tokens:
            if not 0 <= token < self.config.vocab_size:
                raise ArenoError(
                    f"Token id {token} is outside this model's vocabulary of "
                    f"{self.config.vocab_size}. Use the checkpoint's own tokenizer."
                )
