"""The count that keeps incidents few."""

import math
from collections import Counter

MOST_OF_A_KIND = 5
# A firing within this many steps of the last of its kind belongs to the same incident.
QUIET_STEPS = 10


class Quota:
    """Kinds are counted apart, so that a noisy start cannot use up the incident that matters.

    So are the firings that later readings may clear, such as the spikes of hard samples.
    """

    def __init__(self) -> None:
        self._last_firing: dict[str, float] = {}
        self._admitted: Counter[tuple[str, bool]] = Counter()

    def is_spent(self, kind: str, may_pass: bool = False) -> bool:
        return self._admitted[kind, may_pass] >= MOST_OF_A_KIND

    def has_room(self, kind: str, step: int, may_pass: bool = False) -> bool:
        return step - self._last_firing.get(kind, -math.inf) >= QUIET_STEPS and not self.is_spent(kind, may_pass)

    def admit(self, kind: str, step: int, may_pass: bool = False) -> bool:
        """Notes a firing, and tells whether it begins a new incident."""
        is_new = self.has_room(kind, step, may_pass)
        if not self.is_spent(kind, may_pass):
            self._last_firing[kind] = step
        self._admitted[kind, may_pass] += is_new
        return is_new
