"""Pooling the rows of a summary into groups."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from monitorkit.devices import upload
from monitorkit.stats.summary import Summary, merge


class Segments:
    """Groups of rows. A row may be in several groups or none, and a group may be empty.

    Segment reductions use no atomics, so equal inputs give equal bits on every rank and in every run.
    """

    def __init__(self, groups: Sequence[Sequence[int]], device: torch.device) -> None:
        sizes = [len(group) for group in groups]
        self._rows = upload(list(chain.from_iterable(groups)), device, torch.int64)
        self._owners = upload([i for i, size in enumerate(sizes) for _ in range(size)], device, torch.int64)
        self._offsets = upload([0, *accumulate(sizes)], device, torch.int64)
        self._one_to_one = all(size == 1 for size in sizes)

    def pool(self, summary: Summary, fields: Iterable[str]) -> Summary:
        rows = {field: summary[field].index_select(0, self._rows) for field in fields}
        return rows if self._one_to_one else merge(rows, self)

    def max(self, rows: Tensor) -> Tensor:
        return torch.segment_reduce(rows, "max", offsets=self._offsets, unsafe=True, initial=-math.inf)

    def sum(self, rows: Tensor) -> Tensor:
        return torch.segment_reduce(rows, "sum", offsets=self._offsets, unsafe=True, initial=0.0)

    def spread(self, groups: Tensor) -> Tensor:
        return groups.index_select(0, self._owners)
