"""A run in which steps are replayed is bit-identical to one in which they are not."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitorkit import MonitorOrchestrator
from monitorkit.report.explain import verdicts
from tests.support.faults import assert_identical, everything
from tests.support.training import ListLogger, Spy, Task, batches, fit, gradients, with_scaler


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return self.layers(x)
        return checkpoint(self.layers, x.clone().requires_grad_(), use_reentrant=self.reentrant)


class Restless(Task):
    """Its step changes all that a step can."""

    def __init__(self, **options):
        super().__init__(Body, lambda parameters: torch.optim.Adam(parameters, lr=0.01, **options))
        self.teacher = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.size = torchmetrics.MeanMetric()
        self.noise = torch.Generator().manual_seed(0)
        self.calls, self.kept, self.tally = 0, {"train": []}, torch.zeros(())

    def training_step(self, batch, batch_idx):
        x = batch.pop("x")
        x *= 1 + random.random() + np.random.rand() + torch.rand((), generator=self.noise)
        self.teacher.lerp_(self.net.layers[0].bias.detach(), 0.1)
        self.calls += 1
        self.tally += 1
        self.kept["train"].append(batch_idx)
        self.size(x.abs().mean())
        self.log("size", self.size, on_step=True, on_epoch=True)
        self.log("index", float(batch_idx), on_epoch=True, batch_size=1)
        if self.logger:
            self.logger.log_metrics({"direct": batch_idx})
        return (self.net(x).float().square() * x[:, :1].abs()).sqrt().mean()


def outcome(presets, task, **options):
    random.seed(0)
    np.random.seed(0)
    data, logger = [{"x": x} for x in batches(8)], ListLogger()
    data[4]["x"][2] = 0
    grads = Spy("on_train_batch_end", gradients)
    orchestrator = MonitorOrchestrator.from_preset(presets[0], presets[1:], on_error="raise")
    fit(orchestrator, task, data, callbacks=[grads], logger=logger, log_every_n_steps=1, **options)
    own = [(step, row) for step, row in logger.rows if not any("/" in key for key in row)]
    state = [everything(task), grads.seen, torch.get_rng_state(), task.noise.get_state(), task.tally]
    return orchestrator, state, [own, task.calls, task.kept, random.random(), np.random.rand()]


def prepared(setting):
    task = Restless(fused=setting == "fused")
    if "checkpointing" in setting:
        task.net.reentrant = setting == "reentrant checkpointing"
    if setting == "compiled":
        task.net = torch.compile(task.net, backend="aot_eager")
    return task


OPTIONS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "autocast": lambda: {"precision": "bf16-mixed"},
    "scaler": lambda: {"plugins": with_scaler()},
}


@pytest.mark.parametrize(
    "setting", ["plain", "fused", "checkpointing", "reentrant checkpointing", "compiled", *OPTIONS]
)
def test_an_autopsy(setting):
    options = OPTIONS.get(setting, dict)
    _, state, rest = outcome(["base", "+monitors=[skip_nonfinite]"], prepared(setting), **options())
    orchestrator, our_state, our_rest = outcome(["autopsy"], prepared(setting), **options())
    assert [(x["op"], x["samples"], x["batch_idx"]) for x in verdicts(orchestrator.run_dir)] == [("sqrt", [2], 4)]
    torch.testing.assert_close(our_state, state, rtol=0, atol=0, equal_nan=True)
    assert our_rest == rest


def test_other_monitors_do_not_hear_the_replay():
    def counts(*presets):
        counting = "+monitors.seen={source:output,stats:count,every:1}"
        data = [{"x": x} for x in batches(3)]
        data[1]["x"][2] = 0
        return fit(MonitorOrchestrator.from_preset(presets, counting), Restless(), data)["seen/count/total"]

    assert_identical(counts("autopsy"), counts("guarded"))
