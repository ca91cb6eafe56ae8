"""The collector behind `channel_dim`: a summary row per channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.devices import move
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.stats.summary import Summary, combine

ByWidth = dict[tuple[int, int], Summary]  # by the group's index and the number of channels


class Channels(Collector):
    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._found: dict[Read, ByWidth] = {read: {} for read in reads}

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        tensor = torch.atleast_1d(tensor.to_dense())
        dim = self.probe.channel_dim
        if not isinstance(dim, int):
            dim = 1 if tensor.dim() in layer.channels_first_ranks else -1
        memberships = self.memberships[layer]
        summary = self.backend.summarize_channels(
            tensor, dim, {field for read, _ in memberships for field in read.fields}, keep
        )
        for read, group in memberships:
            own = {field: move(summary[field], self.device) for field in read.fields}
            found, key = self._found[read], (group, tensor.size(dim))
            found[key] = combine([found[key], own]) if key in found else own

    def take(self) -> dict[Read, ByWidth]:
        found, self._found = self._found, {read: {} for read in self._found}
        return found

    @staticmethod
    def pool(earlier: ByWidth, later: ByWidth) -> ByWidth:
        return earlier | {key: combine([earlier[key], s]) if key in earlier else s for key, s in later.items()}
