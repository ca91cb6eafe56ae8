"""Summaries of many tensors in a number of launches that depends on their bytes, not on how many they are."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor

from monitorkit.compat import foreach_norm
from monitorkit.devices import upload
from monitorkit.kernels.blocks import FLOATS, blocks, memory_order
from monitorkit.kernels.rows import summarize_rows
from monitorkit.stats.summary import Summary, concat

# Elements per pack. A pack and its float64 temporaries take up to 40 bytes an element.
PACK = 1 << 20

# The fields that torch has a multi-tensor kernel for: field -> (order of the norm, power to raise it to).
_NORMS = {"pow1": (1.0, 1), "pow2": (2.0, 2), "absmax": (math.inf, 1)}
# `min` and `max` take a launch per tensor. From this size on, that is fewer than the tensor's share of a pack's.
_WORTH_A_LAUNCH = 1 << 17


def in_place_from(fields: Collection[str]) -> float:
    """The number of elements from which a tensor is better read `in_place` than packed."""
    others = {*fields} - {"count", *_NORMS}
    return 0 if not others else _WORTH_A_LAUNCH if others <= {"min", "max"} else math.inf


def in_place(tensors: Sequence[Tensor], fields: Collection[str]) -> tuple[Summary, list[int]]:
    """A row per dense tensor, with no copy. Each norm is one multi-tensor kernel that accumulates in float64."""
    out = {"count": upload([tensor.numel() for tensor in tensors], tensors[0].device)}
    for field in _NORMS.keys() & fields:
        order, power = _NORMS[field]
        out[field] = torch.stack(foreach_norm(tensors, order)) ** power
    if "min" in fields or "max" in fields:
        extremes = [value for tensor in tensors for value in memory_order(tensor).aminmax()]
        out["min"], out["max"] = torch.stack(extremes).double().view(-1, 2).unbind(1)
    return out, [1] * len(tensors)


def by_packing(tensors: Sequence[Tensor], fields: Collection[str]) -> tuple[Summary, list[int]]:
    """Lays the tensors out as padded rows of a matrix, a pack at a time. Also returns each tensor's row count."""
    sizes = [tensor.numel() for tensor in tensors]
    width = min(4096, max(32, 1 << (sum(sizes) // len(sizes) // 4).bit_length()))
    if width // 4 <= (common := math.gcd(*sizes)) <= 4096:
        width = common  # no row needs padding
    row_counts = [-(-size // width) for size in sizes]
    if sum(row_counts) * width <= PACK and tensors[0].dtype in FLOATS and not tensors[0].is_mps:
        return _summarize_pack([t if t.dim() == 1 else t.reshape(-1) for t in tensors], width, fields), row_counts
    row_counts = [0] * len(tensors)

    def packs() -> Iterator[list[Tensor]]:
        pack: list[Tensor] = []
        used = 0
        for i, tensor in enumerate(tensors):
            for block in blocks(tensor, PACK):
                rows = -(-block.numel() // width)
                if pack and (used + rows) * width > PACK:
                    yield pack
                    pack, used = [], 0
                pack.append(block)
                used += rows
                row_counts[i] += rows
        yield pack

    return concat([_summarize_pack(pack, width, fields) for pack in packs()]), row_counts


def _summarize_pack(pack: list[Tensor], width: int, fields: Collection[str]) -> Summary:
    sizes = tuple(map(Tensor.numel, pack))
    gaps = [-size % width for size in sizes]
    if not any(gaps):
        return summarize_rows((torch.cat(pack) if len(pack) > 1 else pack[0].contiguous()).view(-1, width), fields)
    filler = pack[0].new_empty(width)
    padding = {gap: filler.narrow(0, 0, gap) for gap in set(gaps)}
    rows = torch.cat(list(chain.from_iterable(zip(pack, map(padding.__getitem__, gaps), strict=True))))
    keep = torch.arange(width, device=rows.device) < _row_lengths(sizes, width, rows.device)
    return summarize_rows(rows.view(-1, width), fields, keep)


@lru_cache(maxsize=512)
def _row_lengths(sizes: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    lengths = [min(width, size - start) for size in sizes for start in range(0, size, width)]
    return upload(lengths, device, torch.int64).unsqueeze(1)
