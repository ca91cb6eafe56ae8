"""The reducer behind `channel_dim`: a summary row per channel."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from monitorkit.devices import upload
from monitorkit.distributed.parts import Part
from monitorkit.kernels.rows import Rows
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer
from monitorkit.stats.summary import Summary, combine, empty

# By the group's index and the number of channels. An entry with no channels marks a group that could not be read whole.
ByWidth = dict[tuple[int, int], Summary]


class _Slab(NamedTuple):
    """Some elements of each of a tensor's channels. A shard has only the channels at `positions`."""

    rows: Rows
    positions: tuple[int, ...] | None


class Channels(Reducer):
    """For each group, a summary with a row per channel. A group whose layers differ in width has one for each."""

    def reset(self) -> None:
        self._slabs: dict[Read, dict[tuple[int, int], list[_Slab]]] = {read: {} for read in self.reads}
        self._parts: dict[Layer, Part | None] = {}

    def counted(self, layer: Layer, tensor: Tensor) -> Tensor | None:
        self._parts[layer] = self.workspace.topology.part(layer, tensor, self.probe)
        return super().counted(layer, tensor)

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        tensor = torch.atleast_1d(tensor.to_dense())
        part = self._parts.get(layer)
        shape = tensor.shape if part is None else part.shape
        dim = self.probe.channel_dim
        if not isinstance(dim, int):
            dim = 1 if len(shape) in layer.channels_first_ranks else -1
        width, positions = shape[dim], None
        if part is not None:
            tensor, unpadded, channels = part.locate(tensor, dim % len(shape))
            positions = tuple(channels)
            keep = unpadded if keep is None else keep
        memberships = self.memberships[layer]
        fields = tuple(sorted({field for read, _ in memberships for field in read.fields}))
        slabs = [
            _Slab(rows, positions) for rows in self.workspace.backend.summarize_channels(tensor, dim, fields, keep)
        ]
        for read, group in memberships:
            self._slabs[read].setdefault((group, width), []).extend(slabs)

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        return Pending(self._slabs[read], partial(_finish, read, invalid))

    @staticmethod
    def merge(earlier: ByWidth, later: ByWidth) -> ByWidth:
        return earlier | {key: combine([earlier[key], s]) if key in earlier else s for key, s in later.items()}


def _finish(
    read: Read, invalid: frozenset[int], found: dict[tuple[int, int], list[_Slab]], device: torch.device
) -> ByWidth:
    def summary_of(slab: _Slab, width: int) -> Summary:
        summary = slab.rows.summary(read.fields, device)
        if slab.positions is None:
            return {field: summary[field] for field in read.fields}
        whole, positions = empty(read.fields, (width,), device), upload(slab.positions, device, torch.int64)
        return {field: whole[field].index_copy(0, positions, summary[field]) for field in read.fields}

    result = {key: combine([summary_of(slab, key[1]) for slab in slabs]) for key, slabs in found.items()}
    return result | {(group, 0): empty(read.fields, (0,), device) for group in invalid}
