"""A task whose step changes all that a step can, and everything that a run of it leaves behind."""

import random

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitorkit import MonitorOrchestrator
from tests.support.faults import everything
from tests.support.training import ListLogger, Spy, Task, batches, fit, gradients


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return self.layers(x)
        return checkpoint(self.layers, x.clone().requires_grad_(), use_reentrant=self.reentrant)


class Memory:
    def __init__(self):
        self.items, self.count = [], 0

    def add(self, item):
        self.items.append(item)
        self.count += 1


class Restless(Task):
    """Its step changes all that a step can."""

    def __init__(self, **options):
        super().__init__(Body, lambda parameters: torch.optim.Adam(parameters, lr=0.01, **options))
        self.teacher = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.size = torchmetrics.MeanMetric()
        self.noise = torch.Generator().manual_seed(0)
        self.dice, self.memory = np.random.default_rng(0), Memory()
        self.calls, self.kept, self.tally = 0, {"train": []}, torch.zeros(())

    def training_step(self, batch, batch_idx):
        x = batch.pop("x")
        x *= 1 + random.random() + np.random.rand() + self.dice.random() + torch.rand((), generator=self.noise)
        self.teacher.lerp_(self.net.layers[0].bias.detach(), 0.1)
        self.calls += 1
        self.memory.add(batch_idx)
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
    return (
        orchestrator,
        state,
        [own, task.calls, task.kept, vars(task.memory), task.dice.random(), random.random(), np.random.rand()],
    )
