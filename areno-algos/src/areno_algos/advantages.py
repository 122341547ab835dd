"""From rewards to advantages."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import mean, pstdev


def group_advantages(
    rewards: Sequence[float],
    groups: Sequence[Hashable],
    *,
    scale: bool = True,
    leave_one_out: bool = False,
    eps: float = 1e-8,
) -> list[float]:
    """Each reward less its group's mean (or the others' mean), over the group's deviation.

    Groups go by id, so a lost sample shifts no other. The deviation always covers the whole
    group: without the one sample that stands out, it could be nearly zero.
    """
    members = defaultdict(list)
    for index, (group, _) in enumerate(zip(groups, rewards, strict=True)):
        members[group].append(index)

    advantages = [0.0] * len(rewards)
    for indices in members.values():
        scores = [rewards[index] for index in indices]
        # Rewards such as 0.1 + 0.2 and 0.3 differ by rounding alone, which teaches nothing.
        if math.isclose(min(scores), max(scores), rel_tol=1e-12):
            continue
        centre = mean(scores)
        gain = len(scores) / (len(scores) - 1) if leave_one_out else 1
        spread = pstdev(scores) + eps if scale else 1
        for index in indices:
            advantages[index] = gain * (rewards[index] - centre) / spread
    return advantages
