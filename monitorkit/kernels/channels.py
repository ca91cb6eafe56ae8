"""Summaries that keep one axis of a tensor, or leave some of its elements out."""

from collections.abc import Collection, Iterator

from torch import Tensor

from monitorkit.kernels.batched import PACK
from monitorkit.kernels.blocks import as_real
from monitorkit.kernels.rows import summarize_rows
from monitorkit.stats.summary import Summary, combine


def summarize_channels(tensor: Tensor, dim: int, fields: Collection[str], keep: Tensor | None = None) -> Summary:
    """A summary row for each index along `dim`, over the elements where `keep`, broadcast to the tensor, is true."""
    keep = None if keep is None else keep.expand_as(tensor).movedim(dim, 0)
    channels = tensor.size(dim)
    return combine(
        [
            summarize_rows(
                as_real(x).reshape(channels, -1),
                fields,
                None if kept is None else kept.reshape(channels, -1),
            )
            for x, kept in _slabs(tensor.movedim(dim, 0), keep)
        ]
    )


def _slabs(tensor: Tensor, keep: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Pieces of about a pack's size that each have all of axis 0."""
    if tensor.numel() <= max(PACK, len(tensor)):
        yield tensor, keep
        return
    longest = max(range(1, tensor.dim()), key=tensor.size)
    masks = (None, None) if keep is None else keep.chunk(2, longest)
    for half, mask in zip(tensor.chunk(2, longest), masks, strict=True):
        yield from _slabs(half, mask)
