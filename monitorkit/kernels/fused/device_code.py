"""The Triton kernels.

Each reads its elements once and keeps a running summary per lane. `FIELDS` is a bit mask over `COLUMNS` and is a
compile-time constant: only the wanted columns are stored, and the compiler drops the arithmetic of all the others.
Sums are float64, so no finite input can leave their range and nothing needs a second look from the host. There are
no float atomics, so results are the same from run to run.
"""

import triton
import triton.language as tl

from monitorkit.stats import distribution
from monitorkit.stats.formats import FORMATS

# fmt: off
COLUMNS = (
    "count", "mean", "m2", "m3", "m4",
    "pow1", "pow2", "zeros", "nans", "infs",
    "underflow_fp16", "underflow_e4m3", "underflow_e5m2", "overflow_fp16", "overflow_e4m3", "overflow_e5m2",
    "max", "finite_max", "absmax", "min", "finite_min",
)
# fmt: on
_WIDTH = tl.constexpr(len(COLUMNS))
_FIRST_SUM, _FIRST_MAX, _FIRST_MIN = (tl.constexpr(COLUMNS.index(name)) for name in ("pow1", "max", "min"))
_NANS = tl.constexpr(COLUMNS.index("nans"))
_FINITE_MAX, _FINITE_MIN = (tl.constexpr(COLUMNS.index(name)) for name in ("finite_max", "finite_min"))

_INF = tl.constexpr(float("inf"))
_FLUSHED_FP16, _FLUSHED_E4M3, _FLUSHED_E5M2 = (tl.constexpr(limits.flushed) for limits in FORMATS.values())
_LIMIT_FP16, _LIMIT_E4M3, _LIMIT_E5M2 = (tl.constexpr(limits.overflowed) for limits in FORMATS.values())
_SHIFT, _BUCKETS = tl.constexpr(distribution.SHIFT), tl.constexpr(distribution.BUCKETS)


@triton.jit
def _add(total: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return total + tl.sum(tl.sum(tile.to(total.dtype), 2), 0)


@triton.jit
def _raise(highest: tl.tensor, tile: tl.tensor, counts: tl.tensor) -> tl.tensor:
    return tl.maximum(highest, tl.max(tl.max(tl.where(counts, tile, -_INF), 2), 0))


@triton.jit
def _nothing(LANES: tl.constexpr) -> tl.tuple:
    """A state has an entry per column. Moments are about a pivot, and minima are kept negated."""
    real = tl.zeros([LANES], tl.float64)
    whole = tl.zeros([LANES], tl.int32)
    lowest = tl.full([LANES], -_INF, tl.float32)
    # fmt: off
    return (
        whole, real, real, real, real,
        real, real, whole, whole, whole,
        whole, whole, whole, whole, whole, whole,
        lowest, lowest, lowest, lowest, lowest,
    )
    # fmt: on


@triton.jit
def _include(state: tl.tuple, tile: tl.tensor, valid: tl.tensor, pivot: tl.tensor) -> tl.tuple:
    """Adds a tile of shape (any, lanes, any), which is zero where it is not valid."""
    x = tile.to(tl.float32)
    size = tl.abs(x)
    wide = x.to(tl.float64)
    offset = tl.where(valid, wide - pivot, 0.0)
    square = offset * offset
    is_number = valid & (x == x)
    is_finite = valid & (size < _INF)
    return (
        _add(state[0], valid),
        _add(state[1], offset),
        _add(state[2], square),
        _add(state[3], square * offset),
        _add(state[4], square * square),
        _add(state[5], tl.abs(wide)),
        _add(state[6], wide * wide),
        _add(state[7], valid & (x == 0)),
        _add(state[8], x != x),
        _add(state[9], size == _INF),
        _add(state[10], (x != 0) & (size <= _FLUSHED_FP16)),
        _add(state[11], (x != 0) & (size <= _FLUSHED_E4M3)),
        _add(state[12], (x != 0) & (size <= _FLUSHED_E5M2)),
        _add(state[13], is_finite & (size >= _LIMIT_FP16)),
        _add(state[14], is_finite & (size > _LIMIT_E4M3)),  # as a float32 the limit is the tie, which still fits
        _add(state[15], is_finite & (size >= _LIMIT_E5M2)),
        _raise(state[16], x, is_number),
        _raise(state[17], x, is_finite),
        _raise(state[18], size, is_number),
        _raise(state[19], -x, is_number),
        _raise(state[20], -x, is_finite),
    )


@triton.jit
def _pivot_of(first: tl.tensor) -> tl.tensor:
    """Any element will do: the cancellation that it leaves is bounded by the number of elements."""
    first = first.to(tl.float32)
    return tl.where(tl.abs(first) < _INF, first, 0.0).to(tl.float64)


@triton.jit
def _span(addresses: tl.tensor, chunks: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """This program's first element and its number of elements. `chunks` has rows of tensor, start and length."""
    row = chunks + 3 * tl.program_id(0)
    address = tl.load(addresses + tl.load(row)) + tl.load(row + 1) * (DTYPE.primitive_bitwidth // 8)
    return address, tl.load(row + 2).to(tl.int32)


@triton.jit
def _tile(LOADS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """Offsets at which each lane makes several loads of one vector each, side by side with the other lanes."""
    vectors = tl.arange(0, LOADS)[:, None, None] * LANES + tl.arange(0, LANES)[None, :, None]
    return vectors * VECTOR + tl.arange(0, VECTOR)[None, None, :]


@triton.jit
def summarize_chunks(
    addresses: tl.tensor,
    chunks: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    FIELDS: tl.constexpr,
    LOADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One row of `partials` per chunk of any of the tensors."""
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    TILE: tl.constexpr = LOADS * LANES * 16 // BYTES
    address, length = _span(addresses, chunks, DTYPE)
    first = address.to(tl.pointer_type(DTYPE))
    pivot = _pivot_of(tl.load(first))
    state = _nothing(LANES)

    # Whole tiles from the first 16-byte boundary on are loaded as vectors, and the elements around them one by one.
    head = tl.minimum(((16 - address % 16) % 16).to(tl.int32) // BYTES, length)
    body = (length - head) // TILE * TILE
    aligned = tl.multiple_of((address + head * BYTES).to(tl.pointer_type(DTYPE)), 16)
    offsets = _tile(LOADS, LANES, 16 // BYTES)
    for start in range(0, body, TILE):
        state = _include(state, tl.load(aligned + start + offsets), tl.full(offsets.shape, 1, tl.int1), pivot)
    for start in range(0, length - body, LOADS * LANES):
        index = start + _tile(LOADS, LANES, 1)
        valid = index < length - body
        state = _include(state, tl.load(first + tl.where(index < head, index, index + body), valid, 0.0), valid, pivot)

    row = partials + tl.program_id(0).to(tl.int64) * (_WIDTH + 1)
    tl.store(row + _WIDTH, pivot)
    for column in tl.static_range(_WIDTH):
        if FIELDS >> column & 1:
            if column < _FIRST_MAX:
                tl.store(row + column, tl.sum(state[column], 0).to(tl.float64))
            else:
                tl.store(row + column, tl.max(state[column], 0).to(tl.float64))


@triton.jit
def summarize_channel_blocks(
    tensor: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    positions: tl.tensor,
    per_program: tl.tensor,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """For a contiguous (outer, channels, inner) tensor, a row of `partials` per channel and stretch of positions."""
    channel = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    exists = channel < channels
    pivot = _pivot_of(tl.load(tensor + channel * inner, exists, 0.0))
    state = _nothing(LANES)
    begin = tl.program_id(1).to(tl.int64) * per_program
    steps = tl.arange(0, ROWS)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    for start in range(0, per_program, ROWS * RUN):
        position = begin + start + steps
        valid = (position < positions) & exists[None, :, None]
        offsets = (position // inner * channels + channel[None, :, None]) * inner + position % inner
        state = _include(state, tl.load(tensor + offsets, valid, 0.0), valid, pivot[None, :, None])

    row = partials + (channel * tl.num_programs(1) + tl.program_id(1)) * (_WIDTH + 1)
    tl.store(row + _WIDTH, pivot, exists)
    for column in tl.static_range(_WIDTH):
        if FIELDS >> column & 1:
            tl.store(row + column, state[column].to(tl.float64), exists)


@triton.jit
def _column(rows: tl.tensor, valid: tl.tensor, column: tl.constexpr, FIELDS: tl.constexpr) -> tl.tensor:
    values = tl.zeros(rows.shape, tl.float64)
    if FIELDS >> column & 1:
        values = tl.load(rows + column, valid, 0.0)
    return values


@triton.jit
def finish(partials: tl.tensor, bounds: tl.tensor, out: tl.tensor, FIELDS: tl.constexpr, ROWS: tl.constexpr) -> None:
    """Merges the rows of `partials` between two `bounds` into one column of `out`, which has a row per field."""
    begin, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
    out += tl.program_id(0)
    stride = tl.num_programs(0).to(tl.int64)

    # The moments of each row move from its own pivot to that of the first row, and their sums then to the mean.
    origin = tl.load(partials + begin * (_WIDTH + 1) + _WIDTH)
    n = tl.zeros([ROWS], tl.float64)
    s1, s2, s3, s4, nans = n, n, n, n, n
    for start in range(begin, end, ROWS):
        index = start + tl.arange(0, ROWS)
        rows, valid = partials + index * (_WIDTH + 1), index < end
        d = tl.load(rows + _WIDTH, valid, 0.0) - origin
        t0, t1, t2 = _column(rows, valid, 0, FIELDS), _column(rows, valid, 1, FIELDS), _column(rows, valid, 2, FIELDS)
        t3, t4 = _column(rows, valid, 3, FIELDS), _column(rows, valid, 4, FIELDS)
        n += t0
        s1 += t1 + d * t0
        s2 += t2 + d * (2 * t1 + d * t0)
        s3 += t3 + d * (3 * t2 + d * (3 * t1 + d * t0))
        s4 += t4 + d * (4 * t3 + d * (6 * t2 + d * (4 * t1 + d * t0)))
        nans += _column(rows, valid, _NANS.value, FIELDS)
    count, u1, u2, u3, u4 = tl.sum(n, 0), tl.sum(s1, 0), tl.sum(s2, 0), tl.sum(s3, 0), tl.sum(s4, 0)
    mean = u1 / count
    moments = (
        count,
        origin + mean,
        u2 - mean * u1,
        u3 - mean * (3 * u2 - 2 * mean * u1),
        u4 - mean * (4 * u3 - mean * (6 * u2 - 3 * mean * u1)),
    )
    for column in tl.static_range(_FIRST_SUM):
        if FIELDS >> column & 1:
            tl.store(out + column * stride, moments[column])

    for column in tl.static_range(_FIRST_SUM, _WIDTH):
        if FIELDS >> column & 1:
            tl.store(out + column * stride, _merged(partials + column, begin, end, tl.sum(nans, 0) > 0, column, ROWS))


@triton.jit
def _merged(
    cells: tl.tensor, begin: tl.tensor, end: tl.tensor, has_nan: tl.tensor, column: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    NEUTRAL: tl.constexpr = 0.0 if column < _FIRST_MAX else -_INF
    lanes = tl.full([ROWS], NEUTRAL, tl.float64)
    for start in range(begin, end, ROWS):
        index = start + tl.arange(0, ROWS)
        values = tl.load(cells + index * (_WIDTH + 1), index < end, NEUTRAL)
        lanes = lanes + values if column < _FIRST_MAX else tl.maximum(lanes, values)
    if column < _FIRST_MAX:
        result = tl.sum(lanes, 0)
    else:
        result = tl.max(lanes, 0) if column < _FIRST_MIN else -tl.max(lanes, 0)
        if column != _FINITE_MAX and column != _FINITE_MIN:
            result = tl.where(has_nan, float("nan"), result)
    return result


@triton.jit
def sketch_chunks(
    addresses: tl.tensor, chunks: tl.tensor, sketch: tl.tensor, DTYPE: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Counts each chunk into `sketch`. Zeros are added up first, or after a ReLU all would queue for one counter."""
    address, length = _span(addresses, chunks, DTYPE)
    first = address.to(tl.pointer_type(DTYPE))
    zeros = tl.zeros([LANES], tl.int32)
    for start in range(0, length, LANES):
        index = start + tl.arange(0, LANES)
        bits = tl.load(first + index, index < length, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
        bucket = (bits >> _SHIFT) & (_BUCKETS - 1)
        zeros += ((bucket == 0) & (index < length)).to(tl.int32)
        tl.atomic_add(sketch + bucket, tl.full([LANES], 1, tl.int64), bucket != 0, sem="relaxed")
    tl.atomic_add(sketch, tl.sum(zeros, 0).to(tl.int64), sem="relaxed")
