"""The collector behind `channel_dim`: a summary row per channel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.devices import move
from monitorkit.distributed.parts import Part
from monitorkit.distributed.topology import Topology
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.stats.summary import Summary, combine, empty

# By the group's index and the number of channels. An entry with no channels marks a group that could not be read whole.
ByWidth = dict[tuple[int, int], Summary]


class Channels(Collector):
    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._found: dict[Read, ByWidth] = {read: {} for read in reads}
        self._parts: dict[Layer, Part | None] = {}

    def counted(self, topology: Topology, layer: Layer, tensor: Tensor) -> Tensor | None:
        self._parts[layer] = topology.part(layer, tensor)
        return super().counted(topology, layer, tensor)

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        tensor = torch.atleast_1d(tensor.to_dense())
        part = self._parts.get(layer)
        shape = tensor.shape if part is None else part.shape
        dim = self.probe.channel_dim
        if not isinstance(dim, int):
            dim = 1 if len(shape) in layer.channels_first_ranks else -1
        width = shape[dim]
        memberships = self.memberships[layer]
        fields = {field for read, _ in memberships for field in read.fields}
        if part is None:
            summary = self.backend.summarize_channels(tensor, dim, fields, keep)
        else:
            tensor, unpadded, channels = part.locate(tensor, dim % len(shape))
            rows = self.backend.summarize_channels(tensor, dim, fields, unpadded if keep is None else keep)
            whole = empty(fields, (width,), tensor.device)
            channels = move(channels, tensor.device)  # FSDP2 may keep its shards on the CPU
            summary = {field: whole[field].index_copy(0, channels, rows[field]) for field in fields}
        for read, group in memberships:
            own = {field: move(summary[field], self.device) for field in read.fields}
            found, key = self._found[read], (group, width)
            found[key] = combine([found[key], own]) if key in found else own

    def take(self) -> dict[Read, ByWidth]:
        found, self._found = self._found, {read: {} for read in self._found}
        spoiled, self._spoiled = self._spoiled, set()
        for read, group in (membership for layer in spoiled for membership in self.memberships[layer]):
            found[read][group, 0] = empty(read.fields, (0,), self.device)
        return found

    @staticmethod
    def pool(earlier: ByWidth, later: ByWidth) -> ByWidth:
        return earlier | {key: combine([earlier[key], s]) if key in earlier else s for key, s in later.items()}
