"""Counting tensors into a log-bucket sketch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from monitorkit.devices import move
from monitorkit.kernels.blocks import blocks, stored_values
from monitorkit.stats.distribution import BUCKETS, SHIFT

_BLOCK = 1 << 20
_FLOAT32 = torch.finfo(torch.float32)


def add_to_sketch(sketch: Tensor, tensors: Iterable[Tensor]) -> None:
    """Adds the tensors' elements to `sketch`, an int64 vector of `BUCKETS` counts. Small tensors go in together."""
    pack: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.layout != torch.strided:
            tensor, zeros = stored_values(tensor)
            sketch[0] += zeros
        for block in blocks(tensor, _BLOCK) if tensor.numel() else ():
            if pack and (size + block.numel() > _BLOCK or block.device != pack[0].device):
                _count(sketch, pack)
                pack, size = [], 0
            if block.dtype == torch.float64:
                block = block.clamp(_FLOAT32.min, _FLOAT32.max).where(block.isfinite(), block)
            pack.append(block)
            size += block.numel()
    if pack:
        _count(sketch, pack)


def _count(sketch: Tensor, pack: list[Tensor]) -> None:
    values = (torch.cat(pack) if len(pack) > 1 else pack[0]).float()
    buckets = (values.view(torch.int32) >> SHIFT).bitwise_and_(BUCKETS - 1)
    if buckets.is_cpu:
        sketch += move(buckets.bincount(minlength=BUCKETS), sketch.device)
    else:
        # `bincount` would read the largest bucket from the host.
        sketch.index_add_(0, move(buckets, sketch.device), sketch.new_ones(()).expand(len(buckets)))
