"""Spectral norms and stable ranks, against the SVD."""

import math

import pytest
import torch
from torch import nn

from tests.support.simulated import Meter, on_device
from tests.support.training import Spy, Task, batches, fit, gradients

STATS = ["spectral_norm", "stable_rank"]


def matrices():
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(300, 300))[0]
    return {
        "random": torch.randn(700, 500),
        "orthogonal": basis,
        "close_gap": basis * torch.linspace(1, 0.9, 300),
        "hidden_top": basis * torch.cat([torch.tensor([1.04]), torch.linspace(1, 0, 299)]),
        "rank_one": torch.randn(90, 1) * torch.randn(70),
        "constant": torch.ones(64, 64),
        "one_row": torch.randn(1, 9),
        "convolution": torch.randn(16, 8, 3, 3),
        "tiny": 1e-30 * torch.randn(20, 30),
        "huge": 1e30 * torch.randn(20, 30),
        "narrow": torch.randn(50, 60).bfloat16(),
    }


def by_svd(tensor):
    values = torch.linalg.svdvals(tensor.flatten(1).double())
    return [values[0].item(), (values.square().sum() / values[0] ** 2).item()]


def holding(tensors):
    task = Task(lambda: nn.ParameterDict({"own": torch.ones(1), **tensors}))
    task.loss = lambda batch: task.net["own"].sum()
    return task


def test_the_first_reading_is_within_two_percent_and_a_group_has_its_worst_member():
    tensors = matrices()
    record = fit(
        {"m": {"source": "param", "stats": STATS, "group_by": ["total", "tensor"]}}, holding(tensors), batches(1)
    )
    expected = {f"net.{name}": by_svd(tensor) for name, tensor in tensors.items()}
    expected["total"] = [max(x[0] for x in expected.values()), min(x[1] for x in expected.values())]
    assert {key.split("/")[2] for key in record} == set(expected)
    for group, values in expected.items():
        assert [record[f"m/{stat}/{group}"][0] for stat in STATS] == pytest.approx(values, rel=0.02, abs=0), group


def test_a_zero_matrix_has_no_stable_rank_and_a_nan_shows():
    task = holding({"zero": torch.zeros(3, 3), "nan": torch.tensor([[1, math.nan], [0, 1]])})
    record = fit({"m": {"source": "param", "stats": STATS, "group_by": "tensor"}}, task, batches(1))
    assert (record["m/spectral_norm/net.zero"], "m/stable_rank/net.zero" in record) == ({0: 0}, False)
    assert all(math.isnan(record[f"m/{stat}/net.nan"][0]) for stat in STATS)


def test_gradients_on_a_device_with_no_wait_and_no_random_draw(device):
    def run(monitors):
        meter, grads = Meter(), Spy("on_before_optimizer_step", gradients)
        record = fit(monitors, Task(), batches(4), callbacks=[meter, grads], **on_device())
        return record, meter.by_batch("host_reads")[:-1], torch.get_rng_state().tolist(), grads.seen[0]

    monitor = {"stats": STATS, "group_by": "tensor", "every": 1}
    record, *ours, grads = run({"g": monitor | {"source": "grad"}, "u": monitor | {"source": "update"}})
    assert ours == list(run({})[1:3])
    found = [record[f"g/{stat}/net.h.0.fc.weight"][0] for stat in STATS]
    assert found == pytest.approx(by_svd(grads["net.h.0.fc.weight"].cpu()), rel=0.02)
    assert len(record["u/stable_rank/net.stem.weight"]) == 4
