"""Keeping a step's micro-batches. Only the first stays on its device, since people accumulate when that is full."""

import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from monitorkit.devices import Download, traits
from monitorkit.diagnose.batches import copied
from monitorkit.distributed.topology import is_dtensor

_SMALLEST_FILED = 1 << 16  # bytes

Taker = Callable[[], Tensor]


class Shelf:
    """A place for tensors: the host's memory for an accelerator's, and a nameless file in a run on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._is_on_host = traits(device).is_host
        self._file: IO[bytes] | None = None

    def put(self, tensor: Tensor) -> Taker:
        if tensor.layout != torch.strided or tensor.is_nested or is_dtensor(tensor) or not tensor.numel():
            return tensor.clone().clone
        if not traits(tensor.device).is_host:
            return partial(_uploaded, Download([tensor], tensor.device), tensor.device)
        if not self._is_on_host or tensor.nbytes < _SMALLEST_FILED:
            return tensor.clone().clone
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, 2)
        self._file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return partial(self._read, start, tensor.shape, tensor.dtype)

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        assert self._file is not None
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.seek(start)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor


def _uploaded(download: Download, device: torch.device) -> Tensor:
    return download.result()[0].to(device)


class Kept:
    """A batch as it is now, on a shelf or else where it is.

    Attributes:
        outline: It, with tensors that need not have their values.
    """

    def __init__(self, batch: Any, shelf: Shelf | None = None) -> None:
        self._takers: list[Taker] = []
        self._shelf = shelf
        self.outline = copied(batch) if shelf is None else copied(batch, partial(self._put, shelf))

    def _put(self, shelf: Shelf, tensor: Tensor) -> Tensor:
        self._takers.append(shelf.put(tensor))
        return tensor if tensor.is_nested else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def take(self) -> Any:
        takers = iter(self._takers)
        return copied(self.outline) if self._shelf is None else copied(self.outline, lambda _: next(takers)())
