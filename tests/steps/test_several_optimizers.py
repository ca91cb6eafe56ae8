"""Muon beside AdamW on one backward, and manual optimisation, which two optimizers force on a LightningModule."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import monitorkit
from monitorkit import ConfigError, MonitorOrchestrator
from tests.steps.loops import GUARDED_NORM, alarms, attach, copy_of, loss_of, mlp, moved, norm_of, recorded
from tests.support.training import Task, batches, fit

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


class Pair:
    """Muon has the first matrix, and AdamW has the other and the biases, in a group each."""

    def __init__(self, nan_step=None):
        self.model, self.nan_step = mlp(), nan_step
        first, last = self.model[0], self.model[2]
        self.groups = [[first.weight], [last.weight], [first.bias, last.bias]]
        groups = [{"params": self.groups[1]}, {"params": self.groups[2], "lr": 0.002}]
        self.optimizers = [torch.optim.Muon(self.groups[0], lr=0.02), torch.optim.AdamW(groups, lr=0.001)]
        self.norms, self.moved = {}, []

    def step(self, backward, optimizers):
        step, before, loss = len(self.moved), copy_of(self.model), loss_of(self.model)
        if step == self.nan_step:
            loss = loss + (0 * self.model[2].bias.sum()).sqrt()  # in AdamW's share alone, which steps second
        backward(loss)
        parts = {"total": list(self.model.parameters()), "opt0": self.groups[0], "opt0.group0": self.groups[0]}
        parts |= {"opt1": self.groups[1] + self.groups[2], "opt1.group0": self.groups[1], "opt1.group1": self.groups[2]}
        for name, parameters in parts.items():
            self.norms.setdefault(name, {})[step] = norm_of(parameters)
        for optimizer in optimizers:
            optimizer.step()
        self.model.zero_grad()
        self.moved.append(set(moved(self.model, before)))


def in_lightning(pair, overrides):
    class Manual(Task):
        def training_step(self, batch, batch_idx):
            pair.step(self.manual_backward, self.optimizers())

        def configure_optimizers(self):
            return pair.optimizers

    task = Manual(lambda: pair.model)
    task.automatic_optimization = False
    fit(MonitorOrchestrator.from_preset("base", overrides, on_error="raise"), task, batches(5))


def attached(pair, overrides, is_given, observes):
    def backward(loss):
        loss.backward()
        if observes:
            monitor.observe(loss)

    with attach(pair.model, pair.optimizers if is_given else None, overrides) as monitor:
        for _ in range(5):
            pair.step(backward, pair.optimizers)


every_loop = pytest.mark.parametrize(
    "train",
    [
        pytest.param(in_lightning, id="lightning"),
        pytest.param(partial(attached, is_given=True, observes=True), id="given"),
        pytest.param(partial(attached, is_given=False, observes=True), id="found"),
        pytest.param(partial(attached, is_given=False, observes=False), id="one line"),
    ],
)


@every_loop
def test_the_total_is_that_of_both_and_each_share_has_a_key(train):
    train(pair := Pair(), [*GUARDED_NORM, "monitors.grad_norm.group_by=[total,optimizer,param_group]"])
    assert {group: recorded(f"grad_norm/l2/{group}") for group in pair.norms} == pair.norms
    assert recorded("grad_norm.opt1/l2/total") == pair.norms["opt1"]
    assert alarms() == []


@every_loop
def test_a_nan_in_one_share_skips_both_steps(train):
    train(pair := Pair(nan_step=2), GUARDED_NORM)
    assert pair.moved == [{True}, {True}, {False}, {True}, {True}]
    (alarm,) = alarms()
    assert "The step was skipped" in alarm


@every_loop
def test_each_groups_learning_rate_is_charted(train):
    train(Pair(), ["+monitors=[learning_rate]", "monitorkit.every=1"])
    rates = {"opt0.group0": 0.02, "opt1.group0": 0.001, "opt1.group1": 0.002}
    assert {group: recorded(f"learning_rate/lr/{group}")[4] for group in rates} == pytest.approx(rates)


def test_health_charts_the_rate_that_each_step_used():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.8)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with monitorkit.attach(model, "health", overrides="monitorkit.every=1"):
        for _ in range(3):
            loss_of(model).backward()
            optimizer.step()
            schedule.step()
    assert recorded("learning_rate/lr/opt0.group0") == pytest.approx({0: 0.8, 1: 0.4, 2: 0.2})


def test_activations_cannot_be_grouped_by_optimizer():
    with pytest.raises(ConfigError, match="optimizer"):
        monitorkit.attach(mlp(), presets={"x": {"source": "output", "stats": "l2", "group_by": "optimizer"}})


def test_an_optimizer_that_sits_every_other_step_out_leaves_the_steps_and_the_totals_true():
    """As in modded-nanogpt, where Adam's gradients add up over two steps."""
    pair, true = Pair(), {}
    with attach(pair.model):
        for step in range(8):
            loss_of(pair.model).backward()
            true[step] = norm_of(pair.model.parameters())
            for optimizer in pair.optimizers[: 2 - step % 2]:
                optimizer.step()
                optimizer.zero_grad()
    assert recorded() == true


def test_a_total_says_which_gradients_no_optimizer_holds(caplog):
    model = mlp()
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    with attach(model, optimizer):
        loss_of(model).backward()
        optimizer.step()
    assert "grad_norm leaves out" in caplog.text
    assert "0.weight" in caplog.text


@pytest.mark.parametrize("kind", ["Muon", "AdamW"])
def test_tiny_gradients_are_a_finding_under_adam_and_not_under_muon(kind):
    model = nn.Linear(64, 64, bias=False)
    optimizer = getattr(torch.optim, kind)(model.parameters())
    with attach(model, optimizer, ["+monitors=[grad_rms_vs_eps]", "++monitors.grad_rms_vs_eps.every=1"]):
        for _ in range(4):
            (1e-8 * model(torch.randn(16, 64)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(alarms()) == (kind == "AdamW")


@pytest.mark.parametrize("spike", [1.0, 1e6])
def test_under_manual_optimisation_the_norm_and_the_spike_guard_come_before_clipping(spike):
    class Clipping(Task):
        def training_step(self, batch, batch_idx):
            optimizer, before = self.optimizers(), copy_of(self)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch) * (spike if batch_idx == 25 else 1))
            true[batch_idx] = norm_of(self.parameters())
            self.clip_gradients(optimizer, 0.01, "norm")
            optimizer.step()
            if not any(moved(self, before)):
                skipped.append(batch_idx)

    task, true, skipped = Clipping(), {}, []
    task.automatic_optimization = False
    overrides = ["+monitors=[grad_norm,skip_spikes]", "monitorkit.every=1", "monitors.skip_spikes.when.after=20"]
    fit(MonitorOrchestrator.from_preset("base", overrides, on_error="raise"), task, batches(28))
    assert (recorded(), skipped) == (true, [25] if spike > 1 else [])


def test_a_nan_that_comes_between_the_last_backward_and_the_step_is_still_stopped():
    class Spoiling(Task):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.net.head.bias.grad.mul_(math.nan if batch_idx == 2 else 1)
            self.optimizers().step()

    task = Spoiling()
    task.automatic_optimization = False
    fit(MonitorOrchestrator.from_preset("guarded", on_error="raise"), task, batches(4))
    assert task.net.head.bias.isfinite().all()
