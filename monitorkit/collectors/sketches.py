"""Sketches for several monitors' groups, with each tensor counted once."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.stats.distribution import BUCKETS

# The groups that a layer is in. Layers of the same cell share a sketch, and a group's sketch is a sum of cells.
_Cell = tuple[tuple[Read, int], ...]


class Sketches:
    def __init__(
        self, memberships: Mapping[Layer, Sequence[tuple[Read, int]]], device: torch.device, backend: Backend
    ) -> None:
        cells = {
            layer: tuple(member for member in members if "sketch" in member[0].fields)
            for layer, members in memberships.items()
        }
        self._cells = {layer: cell for layer, cell in cells.items() if cell}
        self._device = device
        self._backend = backend
        self._counts: dict[_Cell, Tensor] = {}

    def __contains__(self, layer: Layer) -> bool:
        return layer in self._cells

    def add(self, layers: Sequence[Layer], tensors: Sequence[Tensor | None]) -> None:
        if not self._cells:
            return
        by_cell: dict[_Cell, list[Tensor]] = {}
        for layer, tensor in zip(layers, tensors, strict=True):
            if tensor is not None and layer in self._cells:
                by_cell.setdefault(self._cells[layer], []).append(tensor)
        for cell, members in by_cell.items():
            if cell not in self._counts:
                self._counts[cell] = torch.zeros(BUCKETS, dtype=torch.int64, device=self._device)
            self._backend.add_to_sketch(self._counts[cell], members)

    def of(self, read: Read) -> Tensor:
        sketch = torch.zeros(len(read.groups), BUCKETS, dtype=torch.int64, device=self._device)
        for cell, counts in self._counts.items():
            for reader, group in cell:
                if reader is read:
                    sketch[group].add_(counts)
        return sketch

    def clear(self) -> None:
        self._counts.clear()
