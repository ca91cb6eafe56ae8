"""The Triton kernels.

Each reads its elements once and keeps a running summary per lane. `FIELDS` is a bit mask over `COLUMNS` and is a
compile-time constant: only the wanted columns are stored, and the compiler drops the arithmetic of all the others.

A lane sums its block of a tile in float32, in units of the block's largest magnitude and about the block's mean, so
that no power leaves float32's range and no moment cancels. Only the blocks' sums are float64, which holds those of any
finite input. There are no float atomics, so results are the same from run to run.
"""

import triton
import triton.language as tl

from monitorkit.stats import distribution
from monitorkit.stats.catalog import FORMATS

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
_SIGN = tl.constexpr(distribution.BUCKETS // 2)
# Eight octaves of each sign hold 98% of normal data, and `tl.histogram` costs each element a popcount per 32 bins.
_WINDOW = tl.constexpr(512)


@triton.jit
def _sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 2), 0)


@triton.jit
def _count(mask: tl.tensor) -> tl.tensor:
    return _sum(mask.to(tl.int32))


@triton.jit
def _max(tile: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.where(mask, tile, -_INF), 2), 0)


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
def _finite_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < _INF, x, 0.0)


@triton.jit
def _moved(n: tl.tensor, s1: tl.tensor, s2: tl.tensor, s3: tl.tensor, s4: tl.tensor, d: tl.tensor) -> tl.tuple:
    """The sums of the first four powers of `x + d`, from those of `x` (the binomial theorem)."""
    return (
        s1 + d * n,
        s2 + d * (2 * s1 + d * n),
        s3 + d * (3 * s2 + d * (3 * s1 + d * n)),
        s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * n))),
    )


@triton.jit
def _include(state: tl.tuple, tile: tl.tensor, valid: tl.tensor, pivot: tl.tensor) -> tl.tuple:
    """Adds a tile of shape (any, lanes, any), which is zero where it is not valid.

    Any finite element will do as the pivot: what it cancels in float64 is bounded by the number of elements.
    """
    x = tile.to(tl.float32)
    size = tl.abs(x)
    is_finite = valid & (size < _INF)
    count, absmax = _count(valid), _max(size, valid)
    zeros, infs = _count(x == 0), _count(size == _INF)  # these zeros include the padding

    # The unit is a power of two, so scaling is exact. The clamp keeps both it and its reciprocal normal numbers.
    exponent = tl.minimum(tl.maximum(absmax.to(tl.int32, bitcast=True) >> 23, 1), 253)
    unit = (exponent << 23).to(tl.float32, bitcast=True).to(tl.float64)
    unit2 = unit * unit
    scaled = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[None, :, None]

    # Where a block is constant or nearly so, its offsets are a few ulps and their powers add up without rounding.
    centre = _finite_or_zero(_sum(scaled) / tl.maximum(count, 1))
    offset = tl.where(valid, scaled - centre[None, :, None], 0.0)
    square = offset * offset
    s1, s2 = _sum(offset) * unit, _sum(square) * unit2
    s3, s4 = _sum(square * offset) * (unit2 * unit), _sum(square * square) * (unit2 * unit2)
    s1, s2, s3, s4 = _moved(count, s1, s2, s3, s4, centre * unit - pivot)
    return (
        state[0] + count,
        state[1] + s1,
        state[2] + s2,
        state[3] + s3,
        state[4] + s4,
        state[5] + _sum(tl.abs(scaled)) * unit,
        state[6] + _sum(scaled * scaled) * unit2,
        state[7] + zeros - _count(~valid),
        state[8] + _count(x != x),
        state[9] + infs,
        state[10] + _count(size <= _FLUSHED_FP16) - zeros,
        state[11] + _count(size <= _FLUSHED_E4M3) - zeros,
        state[12] + _count(size <= _FLUSHED_E5M2) - zeros,
        state[13] + _count(size >= _LIMIT_FP16) - infs,
        state[14] + _count(size > _LIMIT_E4M3) - infs,  # as a float32 the limit is the tie, which still fits
        state[15] + _count(size >= _LIMIT_E5M2) - infs,
        tl.maximum(state[16], _max(x, valid)),
        tl.maximum(state[17], _max(x, is_finite)),
        tl.maximum(state[18], absmax),
        tl.maximum(state[19], _max(-x, valid)),
        tl.maximum(state[20], _max(-x, is_finite)),
    )


@triton.jit
def _span(addresses: tl.tensor, chunks: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """This program's first element and its number of elements. `chunks` has rows of tensor, start and length."""
    row = chunks + 3 * tl.program_id(0)
    address = tl.load(addresses + tl.load(row)) + tl.load(row + 1) * (DTYPE.primitive_bitwidth // 8)
    return address, tl.load(row + 2).to(tl.int32)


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
    pivot = _finite_or_zero(tl.load(first).to(tl.float32))
    state = _nothing(LANES)

    # Whole tiles from the first 16-byte boundary on are loaded as vectors, and the elements around them one by one.
    head = tl.minimum(((16 - address % 16) % 16).to(tl.int32) // BYTES, length)
    body = (length - head) // TILE * TILE
    aligned = tl.multiple_of((address + head * BYTES).to(tl.pointer_type(DTYPE)), 16)
    for start in range(0, body, TILE):
        # Loaded flat, each vector stays with its lane. Some versions of Triton spread a 3D load's first axis instead.
        tile = tl.load(aligned + start + tl.arange(0, TILE)).reshape(LOADS, LANES, 16 // BYTES)
        state = _include(state, tile, tl.full(tile.shape, 1, tl.int1), pivot)
    for start in range(0, length - body, LOADS * LANES):
        index = start + tl.arange(0, LOADS * LANES)
        valid = index < length - body
        rest = tl.load(first + tl.where(index < head, index, index + body), valid, 0.0)
        state = _include(state, rest.reshape(LOADS, LANES, 1), valid.reshape(LOADS, LANES, 1), pivot)

    row = partials + tl.program_id(0).to(tl.int64) * (_WIDTH + 1)
    tl.store(row + _WIDTH, pivot)
    for column in tl.static_range(_WIDTH):
        if FIELDS >> column & 1:
            if column < _FIRST_MAX:
                tl.store(row + column, tl.sum(state[column], 0).to(tl.float64))
            else:
                tl.store(row + column, tl.max(state[column], 0).to(tl.float64))


# Knowing `channels` to be a multiple of 16, Triton would load across channels and split each block among threads.
@triton.jit(do_not_specialize=["channels"])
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
    pivot = _finite_or_zero(tl.load(tensor + channel * inner, exists, 0.0).to(tl.float32))
    state = _nothing(LANES)
    begin = tl.program_id(1).to(tl.int64) * per_program
    steps = tl.arange(0, ROWS)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    for start in range(0, per_program, ROWS * RUN):
        position = begin + start + steps
        valid = (position < positions) & exists[None, :, None]
        offsets = (position // inner * channels + channel[None, :, None]) * inner + position % inner
        state = _include(state, tl.load(tensor + offsets, valid, 0.0), valid, pivot)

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
        t1, t2, t3, t4 = _moved(t0, t1, t2, t3, t4, d)
        n, s1, s2, s3, s4 = n + t0, s1 + t1, s2 + t2, s3 + t3, s4 + t4
        nans += _column(rows, valid, _NANS.value, FIELDS)
    count, u1, u2, u3, u4 = tl.sum(n, 0), tl.sum(s1, 0), tl.sum(s2, 0), tl.sum(s3, 0), tl.sum(s4, 0)
    mean = u1 / count
    _, m2, m3, m4 = _moved(count, u1, u2, u3, u4, -mean)
    moments = (count, origin + mean, m2, m3, m4)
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
def _buckets(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32).to(tl.int32, bitcast=True) >> _SHIFT) & (_BUCKETS - 1)


@triton.jit
def sketch_chunks(
    addresses: tl.tensor, chunks: tl.tensor, sketch: tl.tensor, DTYPE: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Counts each chunk into `sketch`. A window of buckets takes an atomic per bucket, the rest one per element."""
    address, length = _span(addresses, chunks, DTYPE)
    first = address.to(tl.pointer_type(DTYPE))
    # The window is placed by a sample's geometric mean, which an outlier barely moves. It has five octaves below that.
    sample = _buckets(tl.load(first + tl.arange(0, LANES) * length // LANES)) % _SIGN
    typical = tl.sum(sample, 0) // tl.maximum(tl.sum((sample != 0).to(tl.int32), 0), 1)
    base = tl.minimum(tl.maximum(typical - _WINDOW * 5 // 8, 0), _SIGN - _WINDOW)

    # The first bin of each sign is for its zero, or after a ReLU or dropout many would queue for one counter.
    counts = tl.zeros([2 * _WINDOW], tl.int32)
    for start in range(0, length, LANES):
        index = start + tl.arange(0, LANES)
        bucket = _buckets(tl.load(first + index, index < length, 0.0))
        sign, size = bucket // _SIGN, bucket % _SIGN
        is_binned = (size == 0) | ((size > base) & (size < base + _WINDOW))
        counts += tl.histogram(sign * _WINDOW + tl.maximum(size - base, 0), 2 * _WINDOW, is_binned & (index < length))
        tl.atomic_add(sketch + bucket, 1, ~is_binned, sem="relaxed")
    sign, place = tl.arange(0, 2 * _WINDOW) // _WINDOW, tl.arange(0, 2 * _WINDOW) % _WINDOW
    tl.atomic_add(sketch + sign * _SIGN + tl.where(place > 0, base + place, 0), counts, counts > 0, sem="relaxed")
