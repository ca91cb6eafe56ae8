"""Gradients are true whatever the accumulation, loss scale or optimizers."""

import copy
import math
from functools import partial

import pytest
import torch

from tests.support import reference
from tests.support.training import (
    Spy,
    Task,
    TwoOptimizers,
    batches,
    fit,
    gradients,
    warnings_in,
    with_scaler,
)

HOOKS = ["on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_before_zero_grad"]
MONITOR = {"source": "grad", "stats": ["l2", "mean", "absmax"], "every": 1, "hook": HOOKS}


def in_float32(task_class):
    """The scaler then only multiplies by a power of two, so an unscaled run is an exact reference."""

    class Float32(task_class):
        def training_step(self, batch, batch_idx):
            with torch.autocast("cpu", enabled=False):
                return super().training_step(batch, batch_idx)

    return Float32


def float64_gradients(net, window, factor):
    net = copy.deepcopy(net).double()
    loss = sum((net(batch.double()) - 1).pow(2).mean() for batch in window) / factor
    return torch.autograd.grad(loss, list(net.parameters()))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaler", [False, True])
def test_every_hook_sees_the_gradient_of_the_window(scaler, fused, accumulate):
    data = batches(7)
    nets = Spy("on_before_optimizer_step", lambda task: copy.deepcopy(task.net))
    task = in_float32(Task)(optimizer=partial(torch.optim.Adam, fused=fused))
    plugins = with_scaler(growth_interval=2) if scaler else None
    record = fit({"m": MONITOR}, task, data, callbacks=[nets], plugins=plugins, accumulate_grad_batches=accumulate)

    windows = [data[i : i + accumulate] for i in range(0, 7, accumulate)]
    true = [float64_gradients(net, window, accumulate) for net, window in zip(nets.seen, windows, strict=True)]
    for stat in ("l2", "mean"):
        expected = {step: reference.expect(stat, *grads) for step, grads in enumerate(true)}
        for hook in HOOKS[:3]:
            assert record[f"m.{hook}/{stat}/total"] == expected
        previous = {step + 1: expected[step] for step in range(len(windows) - 1)}
        assert record[f"m.on_before_zero_grad/{stat}/total"] == previous


def test_clipping_lies_between_the_step_and_the_batch_end():
    record = fit({"m": MONITOR}, data=batches(3), gradient_clip_val=0.01)
    assert min(record["m.on_before_optimizer_step/l2/total"].values()) > 0.1
    assert list(record["m.on_train_batch_end/l2/total"].values()) == [pytest.approx(0.01, rel=1e-4)] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_after_an_overflow_the_finite_gradients_are_still_unscaled(fused):
    task = in_float32(Task)(optimizer=partial(torch.optim.Adam, fused=fused))
    data = batches(1)
    *_, head_weight, head_bias = float64_gradients(task.net, data, 1)
    task.net.stem.bias.register_hook(lambda grad: grad * math.inf)
    monitor = MONITOR | {"hook": HOOKS[:3], "group_by": ["total", "block"]}
    record = fit({"m": monitor}, task, data, plugins=with_scaler())
    for hook in HOOKS[:3]:
        assert record[f"m.{hook}/l2/net.head"][0] == reference.expect("l2", head_weight, head_bias)
        assert not math.isfinite(record[f"m.{hook}/l2/total"][0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaler", [False, True])
def test_each_optimizer_reports_only_its_own_parameters(scaler, fused):
    def make_task():
        return in_float32(TwoOptimizers)(optimizer=partial(torch.optim.Adam, fused=fused))

    spy = Spy("on_before_optimizer_step", gradients)
    fit({}, make_task(), batches(3), callbacks=[spy])
    monitors = {"m": MONITOR | {"hook": HOOKS[:2]}, "w": {"source": "param", "stats": "count", "every": 1}}
    record = fit(monitors, make_task(), batches(3), plugins=with_scaler() if scaler else None)

    for index, suffix in enumerate(["", ".opt1"]):
        own = [[g for name, g in seen.items() if ("head" in name) == index] for seen in spy.seen[index::2]]
        for hook in HOOKS[:2]:
            assert record[f"m.{hook}{suffix}/l2/total"] == dict(enumerate(reference.expect("l2", *g) for g in own))
    assert (record["w/count/total"][2], record["w.opt1/count/total"][2]) == (216, 9)


def test_lbfgs_reports_once_per_step_at_the_weights_it_started_from():
    task, data = Task(optimizer=partial(torch.optim.LBFGS, max_iter=3)), batches(2)
    first = float64_gradients(task.net, data[:1], 1)
    record = fit({"m": MONITOR | {"hook": HOOKS[:2]}}, task, data)
    for hook in HOOKS[:2]:
        assert list(record[f"m.{hook}/l2/total"]) == [0, 1]
        assert record[f"m.{hook}/l2/total"][0] == reference.expect("l2", *first)


def test_main_grad_wins_over_grad():
    task = Task()
    task.net.head.weight.main_grad = torch.full((1, 8), 3.0)
    record = fit({"m": {"source": "grad", "stats": "mean", "layers": "head.weight"}}, task, batches(1))
    assert record == {"m/mean/total": {0: 3.0}}


def test_a_quotient_across_sources():
    spy = Spy("on_before_optimizer_step", lambda task: (gradients(task), copy.deepcopy(task.net.h[0].norm)))
    monitor = {"source": "grad", "stats": "rms/param.rms", "layers": r"0\.norm", "group_by": "tensor"}
    record = fit({"m": monitor}, callbacks=[spy])
    grads, norm = spy.seen[9]
    expected = reference.value("rms", grads["net.h.0.norm.weight"]) / reference.value("rms", norm.weight)
    assert record["m/rms_over_param.rms/net.h.0.norm.weight"][9] == pytest.approx(expected)
    assert list(record["m/rms_over_param.rms/net.h.0.norm.bias"]) == [9, 19], "the bias starts at zero"


def test_no_gradient_is_a_reason_and_never_a_zero(caplog):
    class NoLoss(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx == 1 else None

    record = fit({"m": {"source": "grad", "stats": "l2", "every": 1}}, NoLoss(), batches(4))
    assert list(record["m/l2/total"]) == [1]
    (warning,) = warnings_in(caplog)
    assert "Monitor m has no value at step 0" in warning


def test_a_hook_that_manual_optimisation_never_reaches_is_explained(caplog):
    assert fit({"m": MONITOR | {"hook": "on_before_zero_grad"}}, TwoOptimizers(), batches(3)) == {}
    assert "did not reach on_before_zero_grad" in warnings_in(caplog)[0]
