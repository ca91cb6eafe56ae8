import math
import random
import statistics

import pytest
import torch

from tests.support.training import Passes, series, validate

KINDS = ["avg", "ratio", "zscore", "ema"]


def histories(readings, window):
    stats = [f"mean_{kind}" for kind in KINDS]
    monitor = {"source": "output", "stats": stats, "layers": "probe", "stage": "validate", "every": 1, "window": window}
    data = [torch.tensor([reading], dtype=torch.float64) for reading in readings]
    record = series(validate({"m": monitor}, Passes(), data).run_dir)
    return {kind: record.get(f"m/mean_{kind}/total", {}) for kind in KINDS}


@pytest.mark.parametrize("window", [3, 12])
def test_history_stats_look_back_over_the_finite_readings(window):
    rng = random.Random(window)
    readings = [rng.uniform(1, 2) for _ in range(30)]
    readings[4], readings[20] = math.nan, math.inf
    expected = {kind: {} for kind in KINDS}
    for step, reading in enumerate(readings):
        finite = list(filter(math.isfinite, readings[: step + 1]))
        weights = [(1 - 1 / window) ** age for age in reversed(range(len(finite)))]
        expected["ema"][step] = sum(w * x for w, x in zip(weights, finite, strict=True)) / sum(weights)
        if past := list(filter(math.isfinite, readings[:step]))[-window:]:
            mean = expected["avg"][step] = statistics.fmean(past)
        if len(past) >= min(window, 10):
            expected["ratio"][step] = reading / mean
            expected["zscore"][step] = (reading - mean) / statistics.stdev(past)
    assert histories(readings, window) == {kind: pytest.approx(x, nan_ok=True) for kind, x in expected.items()}


def test_a_constant_is_its_own_average_and_has_no_zscore():
    result = histories([0.1] * 15, 100)
    assert result["ema"] == dict.fromkeys(range(15), 0.1)
    assert result["ratio"] == dict.fromkeys(range(10, 15), 1)
    assert result["zscore"] == {}


def test_an_all_zero_history_has_no_ratio():
    assert histories([0.0] * 12 + [1.0], 100)["ratio"] == {}
