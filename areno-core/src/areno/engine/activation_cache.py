"""The mapping from KV cache slots to rows of the activation cache, which training reuses."""

from areno.engine.plan import Plan
from areno.nn.activation_cache import NOWHERE, ActivationCache, prefix_key


class ActivationRows:
    def __init__(self, kept: ActivationCache) -> None:
        self.kept = kept
        self._keys: dict[int, int] = {}  # for each slot, the key of the prefix that ends in it

    def forget_slots(self) -> None:
        self._keys.clear()

    def rows_for(self, plan: Plan, page_size: int, keeps: bool) -> list[int]:
        """Returns a row for each token of `plan`. Without `keeps`, every row is NOWHERE."""
        if not self.kept.capacity:
            return [NOWHERE] * plan.token_count
        keys, written, decoded = self._keys, [], plan.decodes.context
        keys |= {target: keys[source] for source, target in plan.copies}
        slots = decoded.slots().tolist(), decoded.slots(back=1).tolist()
        for token, slot, slot_before in zip(plan.decodes.tokens, *slots, strict=True):
            keys[slot] = prefix_key(keys[slot_before], token)
            written.append(keys[slot])
        for chunk in plan.chunks:
            page, offset = divmod(chunk.position - 1, page_size)
            key = keys[chunk.context.pages[page] * page_size + offset] if chunk.position else 0
            for slot, token in zip(chunk.context.slots, chunk.tokens, strict=True):
                key = keys[slot] = prefix_key(key, token)
                written.append(key)
        return [self.kept.claim(key) if keeps else NOWHERE for key in written]
