"""Summaries of large CPU tensors: float32 passes over blocks that stay in cache.

The values are on the host already, so each block is checked as it is measured. The rare block that float32 cannot
describe (non-finite, or with squares out of its range) is measured again in float64.
"""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from monitorkit.devices import CPU
from monitorkit.kernels.blocks import FLOATS, blocks
from monitorkit.kernels.rows import Rows, reduce_rows
from monitorkit.stats.catalog import FORMATS
from monitorkit.stats.summary import centred

BLOCK = 1 << 20

# A float32 sum of squares is kept this short. `torch.dot` over 2^18 equal values is already 2e-4 off.
_RUN = 4096
# The pivot of a block's moments is the mean of a sample. A prime stride meets every column of a matrix.
_SAMPLE_STRIDE = 1009
# Below this mean square, the squares that underflowed could matter.
_SMALLEST_MEAN_SQUARE = 1e-32
# For most blocks, the smallest and the largest element settle all of these.
_FROM_EXTREMES = ("min", "max", "finite_min", "finite_max", "absmax", "nans", "infs")
_OVERFLOWS = {f"overflow_{name}": limits.overflowed for name, limits in FORMATS.items()}
_UNDERFLOWS = {f"underflow_{name}": limits.flushed for name, limits in FORMATS.items()}


class _OutOfRange(Exception):
    """float32 arithmetic would misreport this block."""


def by_blocks(tensors: Sequence[Tensor], owners: Sequence[int], fields: Collection[str]) -> list[Rows]:
    """A row per block, with every field finished."""
    # A lone pass with no temporaries gains nothing from the cache, and is faster in one piece.
    streaming = tensors[0].dtype == torch.float32 and all(t.is_contiguous() for t in tensors) and _one_pass(fields)
    scratch = torch.empty(3, 0 if streaming else BLOCK, dtype=torch.float32, device=CPU)
    rows: list[dict[str, float]] = []
    row_owners: list[int] = []
    for owner, tensor in zip(owners, tensors, strict=True):
        for block in blocks(tensor, 1 << 30 if streaming else BLOCK):
            rows += _rows(block, fields, scratch)
        row_owners += [owner] * (len(rows) - len(row_owners))
    table = torch.tensor([[row[field] for row in rows] for field in fields], dtype=torch.float64, device=CPU)
    return [Rows(dict(zip(fields, table.unbind(), strict=True)), tuple(row_owners), None)]


def _one_pass(fields: Collection[str]) -> bool:
    return {*fields} <= {"count", "pow2"} or {*fields} <= {"count", *_FROM_EXTREMES}


def _rows(block: Tensor, fields: Collection[str], scratch: Tensor) -> list[dict[str, float]]:
    try:
        row = _measure(block, fields, scratch)
    except _OutOfRange:
        return [_measure_exactly(part, fields) for part in block.split(BLOCK)]
    rest = [field for field in fields if field not in row]
    return [row | _measure_exactly(block, rest) if rest else row]


def _measure_exactly(block: Tensor, fields: Collection[str]) -> dict[str, float]:
    summary = Rows(reduce_rows(block[None], fields), (0,), (len(block),)).summary(fields, CPU)
    return {field: value.tolist()[0] for field, value in summary.items()}


def _measure(x: Tensor, fields: Collection[str], scratch: Tensor) -> dict[str, float]:
    """Those of the fields that have a fast form."""
    n = x.numel()
    if x.dtype == torch.float64:
        raise _OutOfRange
    if x.dtype != torch.float32:
        assert x.dtype in FLOATS
        x = scratch[2, :n].copy_(x)
    out: dict[str, float] = {"count": n}
    underflows = [field for field in _UNDERFLOWS if field in fields]
    if "pow1" in fields or underflows:
        # First, so that the pass that writes is the one that waits for memory.
        magnitude = torch.abs(x, out=scratch[0, :n])
        out["pow1"] = _finite(magnitude.sum())
        if "absmax" in fields and "min" not in fields and "max" not in fields:
            out["absmax"] = _finite(magnitude.amax())
    if "zeros" in fields or underflows:
        has_none = "pow1" in out and _finite(magnitude.amin()) > 0  # a third of the cost of counting them
        out["zeros"] = 0 if has_none else _finite(torch.eq(x, 0, out=scratch[1, :n]).sum())
    for field in underflows:
        out[field] = _finite(torch.le(magnitude, _UNDERFLOWS[field], out=scratch[1, :n]).sum()) - out["zeros"]
    if any(field in fields and field not in out for field in (*_FROM_EXTREMES, *_OVERFLOWS)):
        low, high = map(_finite, x.aminmax())
        out |= {"min": low, "max": high, "absmax": max(-low, high) + 0.0, "nans": 0, "infs": 0}
        out |= {"finite_min": low, "finite_max": high}
        out |= {field: 0 for field, limit in _OVERFLOWS.items() if out["absmax"] < limit}
    if "m2" in fields:
        out |= _moments(x, "m4" in fields, scratch)
        out["pow2"] = out["m2"] + n * out["mean"] ** 2
        return out
    if "mean" in fields:
        out["mean"] = _finite(x.sum()) / n
    if "pow2" in fields:
        out["pow2"] = _sum_of_squares(x)
    return out


def _moments(x: Tensor, higher: bool, scratch: Tensor) -> dict[str, float]:
    n = x.numel()
    pivot = x[:: _SAMPLE_STRIDE if n > BLOCK // 8 else 1].mean(dtype=torch.float64).float()
    deviation = torch.sub(x, pivot, out=scratch[0, :n])
    delta = _finite(deviation.sum()) / n
    moments = {"m2": _sum_of_squares(deviation)}
    if delta**2 > moments["m2"] / n / 2:
        raise _OutOfRange  # the pivot is too far from the mean, so centring would cancel
    if higher:
        # Fourth powers leave float32's range early, so they are taken in units of the variance.
        unit = moments["m2"] / n or 1.0
        square = torch.addcmul(pivot.new_zeros(()), deviation, deviation, value=1 / unit, out=scratch[1, :n])
        moments["m4"] = _sum_of_squares(square) * unit**2
        moments["m3"] = _finite(torch.dot(square, deviation)) * unit
    return {"mean": _finite(pivot) + delta, **centred(float(n), delta, moments)}


def _sum_of_squares(x: Tensor) -> float:
    n = x.numel()
    tail = n % _RUN
    runs = (x[: n - tail] if tail else x).view(-1, _RUN)
    total = _finite(torch.linalg.vector_norm(torch.linalg.vector_norm(runs, dim=1), dtype=torch.float64)) ** 2
    if tail:
        total += _finite(torch.linalg.vector_norm(x[n - tail :], dtype=torch.float64)) ** 2
    if total < n * _SMALLEST_MEAN_SQUARE and any(map(_finite, x.aminmax())):
        raise _OutOfRange
    return total


def _finite(scalar: Tensor) -> float:
    value: float = scalar.tolist()  # type: ignore[assignment]
    if not math.isfinite(value):
        raise _OutOfRange
    return value
