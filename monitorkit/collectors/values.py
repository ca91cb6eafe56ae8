"""The collector behind `exact: true`. It is the only one that keeps every element."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, blanked
from monitorkit.devices import move
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.blocks import as_real
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer

Values = list[list[Tensor]]  # each group's flat tensors


class ExactValues(Collector):
    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._copies: dict[Layer, list[Tensor]] = {}

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        values = blanked(as_real(tensor.to_dense()), keep).clone(memory_format=torch.contiguous_format)
        self._copies.setdefault(layer, []).append(move(values.view(-1), self.device))

    def take(self) -> dict[Read, Values]:
        copies, self._copies = self._copies, {}
        return {
            read: [[values for layer in group for values in copies.get(layer, ())] for group in groups]
            for read, groups in self.groups.items()
        }

    @staticmethod
    def pool(earlier: Values, later: Values) -> Values:
        return [a + b for a, b in zip(earlier, later, strict=True)]
