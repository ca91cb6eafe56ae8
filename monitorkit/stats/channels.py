"""The few numbers that stand for a per-channel vector on a chart."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.stats.catalog import TOP_CHANNELS
from monitorkit.stats.reading import Reading


def digest(vectors: Sequence[Reading], dead: Sequence[Reading], device: torch.device) -> Reading:
    """One group's values for `catalog.digest_keys`. A group has several vectors if it was seen at several widths."""
    size = TOP_CHANNELS + 3
    if not vectors:
        zeros = torch.zeros(size, dtype=torch.float64, device=device)
        return Reading(zeros, zeros.bool())
    value, known = (torch.cat(parts) for parts in zip(*vectors, strict=True))
    channel = torch.cat([torch.arange(len(vector.value), device=device) for vector in vectors])
    count = known.sum()

    # NaN sorts as the largest magnitude, on CUDA only if its sign bit is clear. Channels with no value come last.
    keys = value.abs().where(~value.isnan(), math.nan).where(known, -math.inf)
    magnitude, order = keys.sort(descending=True, stable=True)
    places = torch.arange(TOP_CHANNELS, device=device)
    top = order[places.clamp(max=len(order) - 1)]
    median = magnitude.gather(0, (count // 2).clamp(max=len(order) - 1)[None])
    is_dead, was_read = (torch.cat(parts) for parts in zip(*dead, strict=True))
    dead_share = _share(is_dead.bool() & was_read, was_read)
    return Reading(
        torch.cat([value[top[:1]], channel[top].double(), magnitude[:1] / median, dead_share[None]]),
        torch.cat([count[None] > 0, count > places, (count > 0) & (median != 0), was_read.any()[None]]),
    )


def _share(part: Tensor, whole: Tensor) -> Tensor:
    return part.sum().double() / whole.sum()
