"""Cutting a tensor of any layout and dtype into flat floating blocks, without copying more than a block."""

from collections.abc import Iterator

import torch
from torch import Tensor

from monitorkit.devices import home_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def memory_order(tensor: Tensor) -> Tensor:
    """The same elements, with the axes sorted by their strides."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def flat_view(tensor: Tensor) -> Tensor | None:
    """The elements in memory order, if they fill one stretch of it."""
    if not tensor.is_contiguous():
        tensor = memory_order(tensor)
        if not tensor.is_contiguous():
            return None
    return tensor if tensor.dim() == 1 else tensor.view(-1)


def as_real(tensor: Tensor) -> Tensor:
    """The values in one of `FLOATS`, on a device that has float64. Complex numbers become magnitudes."""
    if tensor.is_mps:
        tensor = tensor.to(home_of(tensor.device))
    if tensor.dtype in FLOATS:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex128).abs()
    return tensor.double() if tensor.element_size() > 2 else tensor.float()


def blocks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Flat blocks of at most `size` elements, in no particular order."""
    flat = flat_view(tensor)
    if flat is not None:
        yield from map(as_real, flat.split(size) if flat.numel() > size else (flat,))
    elif tensor.numel() <= size:
        yield as_real(tensor.reshape(-1))
    else:
        longest = max(range(tensor.dim()), key=tensor.size)
        for half in tensor.chunk(2, longest):
            yield from blocks(half, size)


def stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """A sparse tensor's explicit values, and the number of its implicit zeros."""
    values = (tensor.coalesce() if tensor.layout == torch.sparse_coo else tensor).values()
    return values, tensor.numel() - values.numel()
