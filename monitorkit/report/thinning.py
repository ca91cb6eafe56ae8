"""Fewer points that still show every spike."""

from itertools import pairwise

import numpy as np


def bin_starts(length: int, bins: int) -> np.ndarray:
    """The first index of each of at most `bins` runs of nearly equal length."""
    bins = min(length, max(bins, 1))
    return np.arange(bins) * length // max(bins, 1)


def thin(values: np.ndarray, points: int) -> np.ndarray:
    """About `points` indices: both ends, and each bin's lowest, highest and first non-finite value."""
    if len(values) <= points:
        return np.arange(len(values))
    finite = np.isfinite(values)
    lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    kept = {0, len(values) - 1}
    for start, end in pairwise([*bin_starts(len(values), points // 3), len(values)]):
        kept |= {start + int(lows[start:end].argmin()), start + int(highs[start:end].argmax())}
        if not finite[start:end].all():
            kept.add(start + int(finite[start:end].argmin()))
    return np.array(sorted(kept))


def pool(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each bin of rows, the finite value farthest from its column's median, or NaN if it has none."""
    finite = np.where(np.isfinite(values), values, np.nan)
    lows, highs = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
    middles = lows / 2 + highs / 2
    typical = np.nanmedian(np.where(np.isnan(middles).all(axis=0), 0, middles), axis=0)
    return np.where(middles >= typical, highs, lows)
