"""The reducers that answer for every bit: copies for `exact: true`, and checksums for `moved`."""

from functools import partial

import torch
from torch import Tensor

from monitorkit.devices import move, upload
from monitorkit.kernels.blocks import as_real, blocks, pack_size, stored_values
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer, blanked, invalid_counts
from monitorkit.stats.summary import Summary

ByGroup = list[list[Tensor]]


class _Keeper(Reducer):
    """A reducer that keeps some tensors for each layer."""

    def reset(self) -> None:
        self._kept: dict[Layer, list[Tensor]] = {}

    def _by_group(self, read: Read, invalid: frozenset[int]) -> ByGroup:
        groups = [() if index in invalid else group for index, group in enumerate(self.groups[read])]
        return [[tensor for layer in group for tensor in self._kept.get(layer, ())] for group in groups]


class Values(_Keeper):
    """A flat copy of each tensor. This is the only reducer that keeps every element."""

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        values = blanked(as_real(tensor.to_dense()), keep).clone(memory_format=torch.contiguous_format)
        self._kept.setdefault(layer, []).append(move(values.view(-1), self.workspace.device))

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        return Pending.done(self._by_group(read, invalid))

    @staticmethod
    def merge(earlier: ByGroup, later: ByGroup) -> ByGroup:
        return [a + b for a, b in zip(earlier, later, strict=True)]


class Checksums(_Keeper):
    """The sum of the tensors' bits as integers. Unlike a float sum, it registers one element changing by one ulp."""

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        values = tensor if tensor.layout == torch.strided else stored_values(tensor)[0]
        for block in blocks(values, pack_size(8 * values.numel(), values.device)):
            total = block.view(torch.int16 if block.itemsize == 2 else torch.int32).sum()
            self._kept.setdefault(layer, []).append(move(total, self.workspace.device))

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        return Pending(self._by_group(read, invalid), partial(self._finish, invalid))

    @staticmethod
    def _finish(invalid: frozenset[int], groups: ByGroup, device: torch.device) -> Summary:
        zero = torch.zeros((), dtype=torch.int64, device=device)
        checksum = torch.stack([move(torch.stack(sums).sum(), device) if sums else zero for sums in groups])
        count = upload([bool(sums) for sums in groups], device) + invalid_counts(len(groups), invalid, device)
        return {"count": count, "checksum": checksum, "changes": torch.zeros_like(count)}

    @staticmethod
    def merge(earlier: Summary, later: Summary) -> Summary:
        is_read = later["count"] > 0
        changed = is_read & (earlier["count"] > 0) & (later["checksum"] != earlier["checksum"])
        return {
            "count": earlier["count"] + later["count"],
            "checksum": later["checksum"].where(is_read, earlier["checksum"]),
            "changes": earlier["changes"] + changed,
        }
