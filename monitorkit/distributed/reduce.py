"""Merging summaries across ranks: the two rounds of the merge, as two all-reduces."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from monitorkit.stats.summary import Summary, finish, peaks, terms


def all_merge(summaries: Sequence[Summary]) -> list[Summary]:
    """Each summary, merged with its counterparts on all ranks. Every rank must pass the same layout."""
    peak = _all_reduce([peaks(summary) for summary in summaries], maximum=True)
    total = _all_reduce([terms(summary, p) for summary, p in zip(summaries, peak, strict=True)], maximum=False)
    return [finish(p, t) for p, t in zip(peak, total, strict=True)]


def all_max(values: Tensor) -> Tensor:
    """Backends do not agree on what a maximum makes of NaN, so that travels as a flag."""
    is_nan = values.isnan()
    packed = torch.stack([values.masked_fill(is_nan, -math.inf), is_nan.to(values.dtype)])
    dist.all_reduce(packed, dist.ReduceOp.MAX)
    return packed[0].masked_fill(packed[1] > 0, math.nan)


def _all_reduce(parts: list[Summary], maximum: bool) -> list[Summary]:
    tensors = [part[field] for part in parts for field in sorted(part)]
    if not tensors:
        return parts
    packed = torch.cat([tensor.reshape(-1).double() for tensor in tensors])
    if maximum:
        packed = all_max(packed)
    else:
        dist.all_reduce(packed)
    chunks = iter(packed.split([tensor.numel() for tensor in tensors]))
    return [
        {field: next(chunks).view_as(part[field]).to(part[field].dtype) for field in sorted(part)} for part in parts
    ]
