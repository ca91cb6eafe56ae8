"""Undoing what a bad batch did to the buffers, such as BatchNorm's running statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit import compat
from monitorkit.devices import move
from monitorkit.distributed.topology import is_dtensor
from monitorkit.plan.layers import Layer, current

_Form = tuple[torch.Size, torch.dtype, torch.device]


class BufferBackup:
    """A copy of the buffers. It takes a few ops per dtype however many there are, and never reads the device."""

    def __init__(self, buffers: Sequence[Layer]) -> None:
        # The others are caches, which can be large and hold nothing learnt.
        self._layers = [layer for layer in buffers if compat.is_persistent(layer.owner, layer.attribute)]
        self._saved: list[tuple[list[Layer], list[_Form], Tensor]] = []

    def save(self) -> None:
        alike: dict[tuple[torch.device, torch.dtype], dict[Layer, Tensor]] = {}
        for layer, tensor in zip(self._layers, current(self._layers), strict=True):
            if tensor is not None and not is_dtensor(tensor) and tensor.layout == torch.strided:
                alike.setdefault((tensor.device, tensor.dtype), {})[layer] = tensor
        self._saved = [(list(x), list(map(_form, x.values())), _joined(list(x.values()))) for x in alike.values()]

    def restore(self, condition: Tensor | bool) -> None:
        saved, self._saved = self._saved, []
        if condition is False:
            return
        for layers, forms, before in saved:
            sizes = [form[0].numel() for form in forms]
            pairs = zip(current(layers), forms, before.split(sizes), strict=True)
            # A buffer that has changed its shape or dtype since cannot be put back.
            kept = [(now, old) for now, form, old in pairs if now is not None and _form(now) == form]
            if kept:
                buffers, olds = (list(part) for part in zip(*kept, strict=True))
                chosen = torch.cat(olds)
                if isinstance(condition, Tensor):
                    chosen = chosen.where(move(condition, before.device), _joined(buffers))
                parts = chosen.split([buffer.numel() for buffer in buffers])
                compat.foreach("copy_", buffers, [part.view_as(x) for part, x in zip(parts, buffers, strict=True)])


def _form(tensor: Tensor) -> _Form:
    return tensor.shape, tensor.dtype, tensor.device


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
