"""The one entry to the kernels: picks a route for each tensor and joins what the routes return."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from monitorkit.devices import move, upload
from monitorkit.kernels import batched, cpu
from monitorkit.kernels.blocks import FLOATS, flat_view, stored_values
from monitorkit.stats.segments import Segments
from monitorkit.stats.summary import Summary, collapse, concat, empty

# A route summarises non-empty tensors of one device and dtype, and says how many rows each of them became.
Route = Callable[[Sequence[Tensor], Collection[str]], tuple[Summary, list[int]]]

# Below this many elements, a CPU tensor costs less to copy into a pack than to dispatch ops for.
_SMALL = 1 << 12


def summarize(
    tensors: Sequence[Tensor | None],
    fields: Collection[str],
    device: torch.device,
    preferred: Callable[[Tensor], Route | None] | None = None,
) -> Summary:
    """A summary on `device` with a row per tensor; `None` counts as empty. Never waits for an accelerator.

    `fields` must hold `count`, and with a moment the mean and all lower moments. `preferred` lets another
    backend claim tensors for a route of its own.
    """
    if len(fields) == 1:
        return {"count": upload([0 if tensor is None else tensor.numel() for tensor in tensors], device)}
    in_place_from = batched.in_place_from(fields)
    batches: dict[tuple[Route, torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    implicit_zeros: dict[int, int] = {}
    for i, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if tensor.layout is not torch.strided:
            tensor, zeros = stored_values(tensor)
            if zeros:
                implicit_zeros[i] = zeros
        if size := tensor.numel():
            route = (preferred and preferred(tensor)) or _route(tensor, size, in_place_from)
            batches[route, tensor.device, tensor.dtype][i] = tensor

    parts: list[Summary] = []
    runs: list[tuple[int, int]] = []
    for (route, _, _), batch in batches.items():
        summary, row_counts = route(list(batch.values()), fields)
        parts.append({field: move(summary[field], device) for field in fields})
        runs += zip(batch, row_counts, strict=True)
    if implicit_zeros:
        counts = upload(list(implicit_zeros.values()), device)
        parts.append({field: counts if field in ("count", "zeros") else torch.zeros_like(counts) for field in fields})
        runs += ((i, 1) for i in implicit_zeros)

    if not parts:
        return empty(fields, (len(tensors),), device)
    if len(tensors) == 1:
        return collapse(concat(parts))
    if len(parts) == 1 and len(runs) == len(tensors) == len(parts[0]["count"]) and not implicit_zeros:
        return parts[0]  # a row per tensor already
    return by_owner(tuple(runs), len(tensors), device).pool(concat(parts), fields)


def _route(tensor: Tensor, size: int, in_place_from: float) -> Route:
    if tensor.is_cpu:
        return cpu.by_blocks if size > _SMALL else batched.by_packing
    return _accelerator_route(tensor, size, in_place_from)


def _accelerator_route(tensor: Tensor, size: int, in_place_from: float) -> Route:
    if size < in_place_from or tensor.dtype not in FLOATS or tensor.is_mps:
        return batched.by_packing
    # One tensor with gaps would send the whole list down torch's per-tensor fallback.
    return batched.in_place if tensor.is_contiguous() or flat_view(tensor) is not None else batched.by_packing


@lru_cache(maxsize=256)
def by_owner(runs: tuple[tuple[int, int], ...], tensors: int, device: torch.device) -> Segments:
    """Groups consecutive runs of rows, each given as its owner's index and its length, by owner."""
    rows_of: list[list[int]] = [[] for _ in range(tensors)]
    start = 0
    for tensor, rows in runs:
        rows_of[tensor] += range(start, start + rows)
        start += rows
    return Segments(rows_of, device)
