import math

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monitorkit.kernels.sketch import add_to_sketch
from monitorkit.stats.distribution import BUCKETS, Sketched, Sorted
from tests.kernels.test_accuracy import CASES, normal
from tests.support import reference
from tests.support.training import Passes, batches, fit, series, validate
from tests.support.wandb_file import read_run

PERCENTILES = ["p0", "p0.1", "p1", "p29", "p50", "p75", "p99.9", "p100"]


def described(tensor, stats, **fields):
    task = Passes()
    task.register_buffer("x", tensor)
    monitor = {"source": "buffer", "stats": stats, "hook": "on_validation_end", **fields}
    record = series(validate({"m": monitor}, task, [torch.ones(1)]).run_dir)
    return {stat: record.get(f"m/{stat}/total", {}).get(0) for stat in stats}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("subnormal", "float64")])
def test_percentiles_of_any_tensor(case):
    tensor = CASES[case]()
    assert described(tensor, PERCENTILES) == {stat: reference.expect(stat, tensor) for stat in PERCENTILES}
    assert described(tensor, PERCENTILES, exact=True) == {stat: reference.value(stat, tensor) for stat in PERCENTILES}


def test_nothing_finite_has_no_percentile():
    for exact in (False, True):
        assert set(described(torch.full((5,), math.nan), ["p50", "histogram"], exact=exact).values()) == {None}


def test_exact_percentiles_past_two_to_the_24():
    n = 2**24 + 11
    values = Sorted([[torch.arange(n, dtype=torch.float32) - 2**23]], torch.device("cpu"))
    assert values.percentile(75).item() == (n - 1) * 3 // 4 - 2**23


def test_groups_of_different_monitors_share_their_sketches():
    task = Passes()
    monitor = {"source": "param", "stats": "p75", "hook": "on_validation_end"}
    monitors = {"a": monitor | {"group_by": ["total", "block"]}, "b": monitor | {"layers": "fc"}}
    record = series(validate(monitors, task, [torch.ones(1)]).run_dir)
    assert record["a/p75/total"][0] == reference.expect("p75", *task.parameters())
    assert record["a/p75/net.h.1"][0] == reference.expect("p75", *task.net.h[1].parameters())
    assert record["b/p75/total"][0] == reference.expect("p75", *(p for b in task.net.h for p in b.fc.parameters()))


@pytest.mark.parametrize("size", [50, 100_000])
@pytest.mark.parametrize("outlier", [1e9, -1e9])
def test_a_histogram_stays_readable_beside_one_huge_outlier(size, outlier):
    x = normal(size)
    x[0] = outlier
    low, high, counts = described(x, ["histogram"])["histogram"].values()
    assert -10 < low < -1 < 1 < high < 10
    assert sum(counts) == size
    expected = np.histogram(x.clamp(low, high).numpy(), 64, (low, high))[0]
    assert np.abs(np.cumsum(counts) - np.cumsum(expected)).max() <= 1 + size / 1000


def test_an_exact_histogram_resolves_a_narrow_range():
    x = 1 + normal(1000).double() * 1e-4
    counts, edges = np.histogram(x.numpy(), 64)
    assert described(x, ["histogram"], exact=True)["histogram"] == {
        "low": edges[0],
        "high": edges[-1],
        "counts": counts.tolist(),
    }


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("value", [0.0, 1.0, -3e20])
def test_a_constant_fills_one_bin(value, exact):
    low, high, counts = described(torch.full((9,), value), ["histogram"], exact=exact)["histogram"].values()
    assert low < value < high
    assert sorted(counts)[-2:] == [0, 9]


def test_sketching_never_reads_the_device():
    sketch = torch.zeros(1, BUCKETS, dtype=torch.int64, device="meta")
    add_to_sketch(sketch[0], [torch.empty(3_000_000, device="meta"), torch.empty(5, device="meta").half()])
    bound = torch.empty(1, dtype=torch.float64, device="meta")
    sketched = Sketched({"sketch": sketch, "finite_min": bound, "finite_max": bound})
    for distribution in (sketched, Sorted([[torch.empty(9, device="meta")]], sketch.device)):
        assert (distribution.percentile(50).shape, distribution.histogram().shape) == ((1,), (1, 66))


def test_histograms_are_native_where_a_logger_can_show_them(tmp_path):
    wandb, board, csv = WandbLogger(save_dir=tmp_path), TensorBoardLogger(tmp_path, "b"), CSVLogger(tmp_path, "c")
    record = fit({"m": {"source": "param", "stats": ["histogram", "l2"]}}, data=batches(1), logger=[wandb, board, csv])
    wandb.experiment.finish()
    key = "m/histogram/total"
    counts = record[key][0]["counts"]
    assert sum(counts) == 225
    ((step, logged),) = read_run(tmp_path).series(key)
    assert (step, logged["_type"], logged["values"]) == (0, "histogram", counts)
    (event,) = EventAccumulator(board.log_dir).Reload().Histograms(key)
    assert event.histogram_value.bucket == counts
    assert (tmp_path / "c/version_0/metrics.csv").read_text().splitlines()[0] == "m/l2/total,step"
