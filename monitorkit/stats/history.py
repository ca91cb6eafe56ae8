"""A stat's recent past, kept on the device."""

import math

import torch
from torch import Tensor

from monitorkit.stats.reading import Reading

# Fewer readings than this are no baseline to compare with.
_ENOUGH = 10


class History:
    """For each group, a ring of its last `window` finite readings and their exponential moving average."""

    def __init__(self, groups: int, window: int, device: torch.device) -> None:
        self.window = window
        self.ring = torch.full((groups, window), math.nan, dtype=torch.float64, device=device)
        self.pushed = torch.zeros(groups, dtype=torch.int64, device=device)
        self.ema = torch.zeros(groups, dtype=torch.float64, device=device)
        self.ema_weight = torch.zeros_like(self.ema)

    def push(self, reading: Reading) -> None:
        enters = reading.known & reading.value.isfinite()
        is_slot = torch.arange(self.window, device=enters.device) == (self.pushed % self.window)[:, None]
        self.ring = torch.where(enters[:, None] & is_slot, reading.value[:, None], self.ring)
        self.pushed = self.pushed + enters
        self.ema, self.ema_weight = self._ema_with(reading)

    def _ema_with(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """Dividing by the sum of the weights so far removes the bias of starting from zero."""
        enters = reading.known & reading.value.isfinite()
        weight = torch.where(enters, self.ema_weight * (1 - 1 / self.window) + 1, self.ema_weight)
        return torch.where(enters, self.ema + (reading.value - self.ema) / weight, self.ema), weight

    def baseline(self, kind: str) -> tuple[Tensor | float, Tensor]:
        """The centre and the unit in which a `ratio` or a `zscore` measures a reading."""
        # About one of the readings, so that a constant history has exactly no spread.
        pivot = self.ring[:, :1]
        offsets = self.ring - pivot
        mean_offset = offsets.nanmean(1, keepdim=True)
        mean = (pivot + mean_offset)[:, 0]
        if kind != "zscore":
            return 0.0, mean
        return mean, ((offsets - mean_offset).square().nansum(1) / (self.pushed.clamp(max=self.window) - 1)).sqrt()

    def derive(self, kind: str, reading: Reading) -> Reading:
        """`avg`, `ratio`, `zscore` or `ema`, for a reading that has not been pushed yet."""
        if kind == "ema":
            ema, weight = self._ema_with(reading)
            return Reading(ema, reading.known & (weight > 0))
        centre, unit = self.baseline(kind)
        if kind == "avg":
            return Reading(unit, reading.known & (self.pushed > 0))
        comparable = (self.pushed >= min(self.window, _ENOUGH)) & (unit.abs() > 0)
        return Reading((reading.value - centre) / unit, reading.known & comparable)

    def adopt(self, other: "History", groups: Tensor) -> None:
        """Replaces the past of the marked groups with another's."""
        self.ring = torch.where(groups[:, None], other.ring, self.ring)
        self.pushed = torch.where(groups, other.pushed, self.pushed)
        self.ema = torch.where(groups, other.ema, self.ema)
        self.ema_weight = torch.where(groups, other.ema_weight, self.ema_weight)

    def clear(self, groups: Tensor) -> None:
        self.ring = self.ring.masked_fill(groups[:, None], math.nan)
        self.pushed, self.ema, self.ema_weight = (
            x.masked_fill(groups, 0) for x in (self.pushed, self.ema, self.ema_weight)
        )

    def state(self) -> dict[str, Tensor]:
        return {"ring": self.ring, "pushed": self.pushed, "ema": self.ema, "ema_weight": self.ema_weight}

    def restore(self, state: dict[str, Tensor]) -> None:
        ring, pushed = state["ring"], state["pushed"]
        if (saved := ring.shape[1]) == self.window:
            self.ring, self.pushed = ring, pushed
        else:
            for age in reversed(range(1, min(saved, self.window) + 1)):
                self.push(Reading(ring.gather(1, ((pushed - age) % saved)[:, None])[:, 0], pushed >= age))
        self.ema, self.ema_weight = state["ema"], state["ema_weight"]
