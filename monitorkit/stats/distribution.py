"""Percentiles and histograms of the finite values, from a log-bucket sketch or from the values themselves.

A value's bucket is the top 15 bits of its float32: sign, exponent and six bits of mantissa. A bucket is at most 1/64
of its values wide, so its middle is within 0.8% of all of them. Sketches merge by addition.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from monitorkit.stats.summary import Summary

SHIFT = 17
BUCKETS = 1 << (32 - SHIFT)
BINS = 64

_SIGN = BUCKETS // 2
_FINITE = 0xFF << (23 - SHIFT)  # finite buckets of each sign


@lru_cache
def _edges(device: torch.device) -> Tensor:
    """The edges of the finite buckets in ascending order, with zero between the two signs."""
    positive = (torch.arange(_FINITE + 1, dtype=torch.int32, device=device) << SHIFT).view(torch.float32).double()
    positive = positive.clamp(max=2.0**128)
    return torch.cat([-positive[1:].flip(0), positive])


class Sketched:
    """The distribution of each group of a summary that has `sketch`, `finite_min` and `finite_max`."""

    def __init__(self, summary: Summary) -> None:
        sketch = summary["sketch"]
        self._running = torch.cat([sketch[:, _SIGN : _SIGN + _FINITE].flip(1), sketch[:, :_FINITE]], dim=1).cumsum_(1)
        self._edges = _edges(sketch.device)
        self._low, self._high = summary["finite_min"], summary["finite_max"]
        self.count = self._running[:, -1]

    def percentile(self, q: float) -> Tensor:
        if q in (0, 100):
            return self._high if q else self._low
        return self._ranked(_lower_rank(q, self.count))

    def _ranked(self, rank: Tensor) -> Tensor:
        bucket = torch.searchsorted(self._running, rank[:, None], right=True)[:, 0].clamp(max=2 * _FINITE - 1)
        below, above = self._edges[bucket], self._edges[bucket + 1]
        # The two buckets at zero hold little but zeros, which must be reported as such.
        middle = torch.where(below * above == 0, 0.0, (below + above) / 2)
        return middle.clamp(self._low, self._high)

    def histogram(self) -> Tensor:
        """Equal bins over the bulk of the values. Whatever lies far outside is counted in the outer bins."""
        tail = (self.count // 100 + 1).minimum((self.count - 1) // 4)
        first, last = self._ranked(tail), self._ranked(self.count - 1 - tail)
        margin = torch.where(last > first, last - first, math.inf)
        edges = _bin_edges((first - margin).maximum(self._low), (last + margin).minimum(self._high))

        inner = edges[:, 1:-1].contiguous()
        bucket = (torch.searchsorted(self._edges, inner, right=True) - 1).clamp(0, 2 * _FINITE - 1)
        start = self._edges[bucket].maximum(self._low[:, None])
        end = self._edges[bucket + 1].minimum(self._high[:, None])
        # Values are taken to be spread evenly over a bucket.
        beyond = torch.where(inner <= start, 1.0, ((end - inner) / (end - start)).nan_to_num(0.0).clamp(0, 1))
        beyond = torch.where(inner > end, 0.0, beyond)
        through = self._running.gather(1, bucket)
        before = self._running.gather(1, (bucket - 1).clamp(min=0)) * (bucket > 0)
        return _histogram(edges, (through - beyond * (through - before)).round(), self.count)


class Sorted:
    """The exact distribution of each group's flat tensors. Sorting takes the place of a host read of their sizes."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], device: torch.device) -> None:
        padding = torch.full((1,), math.inf, dtype=torch.float32, device=device)
        self._sorted = [
            torch.cat([*parts, padding]).nan_to_num_(math.inf, math.inf, math.inf).sort().values for parts in groups
        ]
        self.count = torch.stack([values.isfinite().sum() for values in self._sorted])

    def percentile(self, q: float) -> Tensor:
        ranks = _lower_rank(q, self.count)[:, None]
        return torch.cat([values.gather(0, rank).double() for values, rank in zip(self._sorted, ranks, strict=True)])

    def histogram(self) -> Tensor:
        """Equal bins from the smallest value to the largest."""
        edges = _bin_edges(self.percentile(0), self.percentile(100))
        below = [torch.searchsorted(x.double(), row[1:-1]) for x, row in zip(self._sorted, edges, strict=True)]
        return _histogram(edges, torch.stack(below).double(), self.count)


Distribution = Sketched | Sorted


def _lower_rank(q: float, count: Tensor) -> Tensor:
    return ((count - 1).clamp(min=0).double() * q / 100).floor().long()


def _bin_edges(low: Tensor, high: Tensor) -> Tensor:
    padding = torch.where(high > low, 0.0, (low.abs() / 100).clamp(min=0.5))  # a constant still gets a range
    steps = torch.linspace(0, 1, BINS + 1, dtype=torch.float64, device=low.device)
    return torch.lerp((low - padding)[:, None], (high + padding)[:, None], steps)


def _histogram(edges: Tensor, below: Tensor, count: Tensor) -> Tensor:
    """For each group: the two outer edges, then the bins' counts."""
    total = count[:, None].double()
    counts = below.diff(prepend=torch.zeros_like(total), append=total)
    return torch.cat([edges[:, :1], edges[:, -1:], counts], dim=1)
