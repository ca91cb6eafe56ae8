import math

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from monitorkit import MonitorOrchestrator
from tests.support.training import Passes, Task, batches, fit, series, tensors_of, validate

STATS = ["absmax", "min", "max", "mean", "std", "rms", "sumsq", "zero_frac"]
PROBE = {"source": "output", "stats": STATS, "layers": "probe", "stage": "validate", "over": "run", "channel_dim": -1}


def by_channel(tensors, dim):
    x = torch.cat([t.double().movedim(dim, -1).reshape(-1, t.size(dim)) for t in tensors])
    values = x.abs().amax(0), x.amin(0), x.amax(0), x.mean(0), x.std(0), x.square().mean(0).sqrt(), x.square().sum(0)
    return dict(zip(STATS, (*values, (x == 0).double().mean(0)), strict=True))


@pytest.mark.parametrize(
    ("shapes", "dim"),
    [
        ([(5,), (5,)], -1),
        ([(9, 5), (2, 5)], 1),
        ([(3, 7, 5), (1, 2, 5)], -1),
        ([(2, 5, 3, 4, 2)], 1),
        ([(3, 400, 1100)], 1),
    ],
)
def test_vectors_of_any_rank_pool_uneven_batches(shapes, dim):
    data = [batches(1, shape, seed)[0].clamp(min=0.0) + seed for seed, shape in enumerate(shapes)]
    orchestrator = validate({"m": PROBE | {"channel_dim": dim}}, Passes(), data)
    expected = by_channel(data, dim)
    torch.testing.assert_close(orchestrator.channels("m"), {"probe": expected})
    path = orchestrator.run_dir / "channels/m.safetensors"
    torch.testing.assert_close(load_file(path), {f"probe/{stat}": vector for stat, vector in expected.items()})
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "monitorkit-channels", "version": "1", "step": "0", "label": "m"}


def test_auto_follows_convolutions_through_their_norms_and_activations():
    def cnn():
        return nn.Sequential(nn.Conv2d(2, 3, 1), nn.GroupNorm(1, 3), nn.ReLU(), nn.Linear(5, 7), nn.ReLU())

    orchestrator = validate(
        {"m": PROBE | {"layers": r"\d", "channel_dim": "auto"}}, Task(cnn), batches(1, (4, 2, 6, 5))
    )
    assert [len(stats["max"]) for stats in orchestrator.channels("m").values()] == [3, 3, 3, 7, 7]


def test_sum_of_squares_as_the_mean_per_batch_under_a_mask():
    data = [{"x": x, "keep": x[..., 0] > 0} for x in batches(3, (4, 6, 5))]
    monitor = PROBE | {"stats": "sumsq", "reduce": "mean", "mask": "keep"}
    expected = torch.stack([batch["x"][batch["keep"]].double().square().sum(0) for batch in data]).mean(0)
    torch.testing.assert_close(validate({"m": monitor}, Passes(), data).channels("m"), {"probe": {"sumsq": expected}})


def test_one_module_at_two_widths_stays_apart():
    narrow, wide = batches(2, (4, 3)), batches(1, (4, 5))
    channels = validate({"m": PROBE}, Passes(), [narrow[0], *wide, narrow[1]]).channels("m")
    torch.testing.assert_close(channels, {"probe@3": by_channel(narrow, -1), "probe@5": by_channel(wide, -1)})


def test_charts_get_a_digest_and_not_the_vector():
    x = torch.tensor([[0.0, 2.0, -40.0, 1.0, 3.0], [0.0, 0.0, 1.0, 1.0, 1.0]])
    record = series(validate({"m": PROBE | {"stats": ["absmax", "min"]}}, Passes(), [x]).run_dir)
    assert {key.split("/")[1]: values[0] for key, values in record.items()} == {
        "absmax_top1": 40,
        "absmax_top1_channel": 2,
        "absmax_top2_channel": 4,
        "absmax_top3_channel": 1,
        "absmax_max_to_median": 20,
        "dead_frac": 0.2,
    }


def test_nan_constant_and_empty_tensors():
    data = [torch.empty(0, 2), torch.tensor([[math.nan, 3.0], [1.0, 3.0]])]
    vectors = validate({"m": PROBE}, Passes(), data).channels("m")["probe"]
    torch.testing.assert_close(vectors, by_channel(data[1:], -1), equal_nan=True)


def test_stages_stay_apart():
    task = Task()
    seen = tensors_of(task, "net.stem")
    overrides = ["+monitors=[channel_range]", "monitors.channel_range.layers=stem"]
    orchestrator = MonitorOrchestrator.from_preset("base", overrides)
    fit(orchestrator, task, batches(3), val=batches(2, seed=9))
    for stage, tensors in [(None, seen[:3]), ("validate", seen[3:])]:
        vectors = orchestrator.channels("channel_range", stage)["net.stem"]
        torch.testing.assert_close(vectors["min"], by_channel(tensors, -1)["min"])
    with pytest.raises(KeyError, match="Did you mean channel_range"):
        orchestrator.channels("channel_rnage")


def test_both_operands_of_a_two_input_module():
    class Product(nn.Module):
        def forward(self, a, b):
            return a * b

    class Multiplies(Passes):
        def validation_step(self, batch, batch_idx):
            self.probe(batch, -2 * batch)

    task, data = Multiplies(), batches(2)
    task.probe = Product()
    channels = validate({"m": PROBE | {"source": "input", "select": [0, 1]}}, task, data).channels("m")
    expected = {"probe": by_channel(data, -1), "probe:1": by_channel([-2 * x for x in data], -1)}
    torch.testing.assert_close(channels, expected)
