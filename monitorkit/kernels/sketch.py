"""Counting tensors into a log-bucket sketch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.devices import move, traits
from monitorkit.kernels.blocks import blocks, pack_size, stored_values
from monitorkit.stats.distribution import BUCKETS, SHIFT

_ON_HOST, _ON_DEVICE = 1 << 20, 1 << 23  # elements at a time, at four bytes each
_FLOAT32 = torch.finfo(torch.float32)


def add_to_sketch(sketch: Tensor, tensors: Sequence[Tensor]) -> None:
    """Adds the tensors' elements to `sketch`, a vector of `BUCKETS` counts. Small tensors go in together."""
    room = (
        _ON_HOST
        if traits(sketch.device).is_host
        else max(_ON_DEVICE, pack_size(sum(map(Tensor.numel, tensors)), sketch.device))
    )
    pack: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.layout != torch.strided:
            tensor, zeros = stored_values(tensor)
            sketch[0] += zeros
        for block in blocks(tensor, room) if tensor.numel() else ():
            if pack and (size + block.numel() > room or block.device != pack[0].device):
                _count(sketch, pack)
                pack, size = [], 0
            if block.dtype == torch.float64:
                block = block.clamp(_FLOAT32.min, _FLOAT32.max).where(block.isfinite(), block)
            pack.append(block)
            size += block.numel()
    if pack:
        _count(sketch, pack)


def _count(sketch: Tensor, pack: list[Tensor]) -> None:
    buckets = torch.cat(pack).float().view(torch.int32).bitwise_right_shift_(SHIFT).bitwise_and_(BUCKETS - 1)
    if traits(buckets.device).is_host:
        sketch += move(buckets.bincount(minlength=BUCKETS), sketch.device)
    else:
        # `bincount` would read the largest bucket from the host.
        sketch.index_add_(0, move(buckets, sketch.device), sketch.new_ones(()).expand(len(buckets)))
