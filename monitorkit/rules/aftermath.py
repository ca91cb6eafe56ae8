"""What the readings after a firing say about it: the field `when.clears_after`."""

import statistics
from typing import Any

# A spike is lone if it lasts for at most so many readings. It is sound data's if it stays within so many times the
# largest reading of the run, and has passed if the readings after it lie under this share of the limit.
_LONE, _PLAUSIBLE, _CALM = 2, 10, 0.25


class Aftermath:
    """One rule's firings, from the first until enough readings in a row have not crossed.

    Args:
        readings: How many that takes.
        spike_limit: For a rule on a `_ratio` or a `_zscore`, its `above`.
    """

    def __init__(self, readings: int, spike_limit: float | None) -> None:
        self._readings = readings
        self._spike_limit = spike_limit
        self._largest = 0.0
        self._since: int | None = None
        self._firings = 0
        self._may_pass = True
        self._calm: list[float] = []

    def note_firing(self, step: int, size: float, is_final: bool) -> bool:
        """Returns whether it may yet be cleared.

        Args:
            size: The magnitude of the tested stat, without its history suffix.
            is_final: Nothing can undo it, as with a NaN or a step that was skipped.
        """
        if self._since is None:
            self._since, self._firings, self._may_pass = step, 0, True
        self._firings += 1
        self._calm = []
        if self._spike_limit is not None and (self._firings > _LONE or size > _PLAUSIBLE * self._largest):
            is_final = True
        self._may_pass &= not is_final
        return self._may_pass

    def note_crossing(self) -> None:
        """Of a reading that crosses, and has not used up the rule's patience."""
        self._calm = []

    def note_calm(self, size: float, tested: float) -> int | None:
        """If this reading clears the firings before it, returns the step of the first of them."""
        self._largest = max(self._largest, size)
        if self._since is None:
            return None
        self._calm.append(tested)
        if len(self._calm) < self._readings:
            return None
        since, self._since = self._since, None
        is_back = self._spike_limit is None or statistics.median(self._calm) <= _CALM * self._spike_limit
        return since if self._may_pass and is_back else None

    def state_dict(self) -> dict[str, Any]:
        counts = {"since": self._since, "firings": self._firings, "may_pass": self._may_pass}
        return counts | {"largest": self._largest, "calm": list(self._calm)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since, self._firings, self._may_pass = state["since"], state["firings"], state["may_pass"]
        self._largest, self._calm = state["largest"], list(state["calm"])
