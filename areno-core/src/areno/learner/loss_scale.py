"""This module scales an fp16 model's loss, so that its small gradients do not round to zero."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 200  # updates
_LARGEST = 2.0**24


@dataclass
class LossScale:
    """The scale falls when a gradient overflows, and doubles after many updates that did not."""

    value: float = 2.0**16
    clean_updates: int = 0

    def lower(self) -> bool:
        """Lowers the scale after an overflow, and returns whether it could."""
        if self.value == 1:
            return False
        self.value, self.clean_updates = max(1.0, self.value / 4), 0
        return True

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates == _GROWTH_INTERVAL:
            self.value, self.clean_updates = min(2 * self.value, _LARGEST), 0
