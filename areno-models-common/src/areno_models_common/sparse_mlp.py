"""An MLP of routed experts, with an optional shared expert."""

from torch import Tensor, nn

from areno.plugin import Cache, Experts, Forest, Mixer, activate


class SparseMLP(Mixer):
    """The shared expert's output is scaled by a sigmoid `gate`, if there is one."""

    can_replay = is_batch_invariant = True

    def __init__(
        self, routed: Experts, shared: nn.Module | None = None, gate: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.routed, self.shared, self.gate = routed, shared, gate

    def can_split(self, ranks: int) -> bool:
        return True

    def forward(self, x: Tensor, forest: Forest, cache: Cache | None) -> Tensor:
        routed = self.routed(x, forest, cache)
        if self.shared is None:
            return routed
        shared = self.shared(x)
        return routed + (shared * activate(self.gate(x), "sigmoid") if self.gate else shared)
