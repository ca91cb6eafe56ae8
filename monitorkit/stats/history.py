"""A stat's recent past, kept on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monitorkit.stats.summary import Reading

# Fewer readings than this are no baseline to compare with.
_ENOUGH = 10
_STATE = ("ring", "pushed", "ema", "ema_weight")


class Baseline(NamedTuple):
    """What a history makes of the next finite reading. A unit of NaN means that it gives no value yet."""

    centre: Any
    unit: Any
    offset: Any

    def apply(self, reading: Reading) -> Reading:
        """Uses operators alone, so that it gives the same bits on arrays and on a device's tensors."""
        value = (reading.value - self.centre) / self.unit + self.offset
        return Reading(value, reading.known & (self.unit == self.unit))


class History:
    """For each group, a ring of its last `window` finite readings and their exponential moving average."""

    def __init__(self, groups: int, window: int) -> None:
        self.window = window
        self.ring = np.full((groups, window), np.nan)
        self.pushed = np.zeros(groups, dtype=np.int64)
        self.ema = np.zeros(groups)
        self.ema_weight = np.zeros(groups)

    def push(self, reading: Reading) -> None:
        (groups,) = (reading.known & np.isfinite(reading.value)).nonzero()
        values = reading.value[groups]
        self.ring[groups, self.pushed[groups] % self.window] = values
        self.pushed[groups] += 1
        self.ema_weight[groups] = weight = self._next_weight()[groups]
        self.ema[groups] += (values - self.ema[groups]) / weight

    def _next_weight(self) -> np.ndarray:
        """Dividing by the sum of the weights so far removes the bias of starting from zero."""
        return self.ema_weight * (1 - 1 / self.window) + 1

    def baseline(self, kind: str) -> Baseline:
        """For `avg`, `ratio`, `zscore` or `ema`."""
        if kind == "ema":
            return Baseline(self.ema, self._next_weight(), self.ema)
        count, zero = np.minimum(self.pushed, self.window), np.zeros(len(self.ring))
        # About one of the readings, so that a constant history has exactly no spread.
        ring = self.ring[:, : count.max(initial=1)]
        offsets, is_filled = ring - ring[:, :1], ring == ring
        mean_offset = offsets.sum(1, where=is_filled) / count
        mean = self.ring[:, 0] + mean_offset
        if kind == "avg":
            return Baseline(zero, np.where(count > 0, np.inf, np.nan), mean)
        centre, unit = zero, mean
        if kind == "zscore":
            squares = (offsets - mean_offset[:, None]) ** 2
            centre, unit = mean, np.sqrt(squares.sum(1, where=is_filled) / (count - 1))
        is_comparable = (count >= min(self.window, _ENOUGH)) & (unit != 0)
        return Baseline(centre, np.where(is_comparable, unit, np.nan), zero)

    def derive(self, kind: str, reading: Reading) -> Reading:
        """The history stat of a reading that has not been pushed yet."""
        baseline = self.baseline(kind)
        value, known = baseline.apply(reading)
        if kind in ("ratio", "zscore"):
            return Reading(value, known)
        # An average passes over a reading that is not finite.
        is_finite = np.isfinite(reading.value)
        return Reading(np.where(is_finite, value, baseline.offset), known & (is_finite | (self.pushed > 0)))

    def adopt(self, other: "History", groups: np.ndarray) -> None:
        """Replaces the past of the marked groups with another's."""
        for name in _STATE:
            getattr(self, name)[groups] = getattr(other, name)[groups]

    def clear(self, groups: np.ndarray) -> None:
        self.ring[groups] = np.nan
        self.pushed[groups] = self.ema[groups] = self.ema_weight[groups] = 0

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name), device="cpu") for name in _STATE}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        ring, pushed, ema, ema_weight = (state[name].cpu().numpy().copy() for name in _STATE)
        if (saved := ring.shape[1]) == self.window:
            self.ring, self.pushed = ring, pushed
        else:
            for age in range(min(saved, self.window), 0, -1):
                self.push(Reading(ring[np.arange(len(ring)), (pushed - age) % saved], pushed >= age))
        self.ema, self.ema_weight = ema, ema_weight


class Peaks:
    """For each group, the `rank` largest readings so far. Their least is a size that no lone spike can move."""

    def __init__(self, groups: int, rank: int) -> None:
        self.largest = np.zeros((groups, rank))  # ascending

    @property
    def value(self) -> np.ndarray:
        """Zero until there have been that many positive readings."""
        return self.largest[:, 0]

    def push(self, values: np.ndarray, groups: np.ndarray) -> None:
        """Takes in a row of readings for each of the marked groups. NaN stands for none."""
        if (groups & (values > self.largest[:, :1]).any(1)).any():
            pooled = np.concatenate([self.largest, np.nan_to_num(values)], axis=1)
            self.largest[groups] = np.sort(pooled[groups])[:, -self.largest.shape[1] :]
