"""The collector behind `moved`, which tells whether tensors have changed without keeping a copy of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.devices import move, upload
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.blocks import blocks, stored_values
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.stats.summary import Summary

_BLOCK = 1 << 20


class Checksums(Collector):
    """Sums the tensors' bits as integers. Unlike a float sum, that registers one element changing by one ulp."""

    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._sums: dict[Layer, list[Tensor]] = {}

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        values = tensor if tensor.layout == torch.strided else stored_values(tensor)[0]
        sums = (
            block.view(torch.int16 if block.itemsize == 2 else torch.int32).sum() for block in blocks(values, _BLOCK)
        )
        self._sums.setdefault(layer, []).extend(move(total, self.device) for total in sums)

    def take(self) -> dict[Read, Summary]:
        sums, self._sums = self._sums, {}
        zero = torch.zeros((), dtype=torch.int64, device=self.device)
        out = {}
        for read, groups in self.groups.items():
            parts = [[total for layer in group for total in sums.get(layer, ())] for group in groups]
            count = upload([bool(part) for part in parts], self.device)
            checksum = torch.stack([torch.stack([zero, *part]).sum() for part in parts])
            out[read] = {"count": count, "checksum": checksum, "changes": torch.zeros_like(count)}
        return out

    @staticmethod
    def pool(earlier: Summary, later: Summary) -> Summary:
        is_read = later["count"] > 0
        changed = is_read & (earlier["count"] > 0) & (later["checksum"] != earlier["checksum"])
        return {
            "count": earlier["count"] + later["count"],
            "checksum": later["checksum"].where(is_read, earlier["checksum"]),
            "changes": earlier["changes"] + changed,
        }
