"""Which samples of a batch are at fault. A tensor's shape only suggests them; a replay without them decides."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from monitorkit.diagnose.origins import Spread

_MOST_GUESSES = 3
# A sample stands out if its loss is this many times the median.
_OUTLIER = 5
_MOST_NAMED = 5

Rows = list[int]


def _layouts(shape: Sequence[int], size: int) -> Iterator[tuple[int, Callable[[int], int]]]:
    """The axes that may hold the samples, the likeliest first, each with the sample of an index along it."""
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] != size):
        if (each := shape[axis] // size) and shape[axis] % size == 0:
            yield axis, lambda index, each=each: index // each  # type: ignore[misc]
            if each > 1:
                yield axis, lambda index: index % size


def _distinct(guesses: Iterator[Rows], size: int) -> list[Rows]:
    partial = dict.fromkeys(tuple(rows) for rows in guesses if 0 < len(rows) < size)
    return [list(rows) for rows in partial][:_MOST_GUESSES]


def guesses(spread: Spread, size: int) -> list[Rows]:
    layouts = _layouts(spread.shape, size)
    return _distinct((sorted({*map(sample_of, spread.indices[axis])}) for axis, sample_of in layouts), size)


def outliers(terms: Tensor, size: int) -> list[Rows]:
    """Guesses at the samples whose terms of a loss stand out."""

    def standing_out(axis: int, sample_of: Callable[[int], int]) -> Rows:
        sums = [0.0] * size
        for index, value in enumerate(terms.movedim(axis, 0).reshape(terms.size(axis), -1).float().sum(1).tolist()):
            sums[sample_of(index)] += value
        limit = max(_OUTLIER * sorted(sums)[(size - 1) // 2], max(sums) / 20)
        return [row for row, total in enumerate(sums) if total > limit]

    return _distinct((standing_out(*layout) for layout in _layouts(terms.shape, size)), size)


def without(rows: Rows, size: int) -> Rows:
    """The order of a batch in which other samples take the place of these."""
    others = [row for row in range(size) if row not in rows]
    return [others[rows.index(row) % len(others)] if row in rows else row for row in range(size)]


def in_words(rows: Rows, size: int, ids: Sequence[str | int] | None) -> str:
    """For example: 1 of 32 samples: row 2 (id "clip-00817")."""
    labels = [f'"{name}"' if isinstance(name, str) else name for name in ids or ()]
    named = [f"{row} (id {labels[row]})" if labels else str(row) for row in rows[:_MOST_NAMED]]
    rest = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
    return f"{len(rows)} of {size} samples: row{'s' * (len(rows) > 1)} {', '.join(named)}{rest}"
