"""Tasks whose gradients or batches go wrong on chosen steps."""

import copy
import json

import torch
from torch import nn

from monitorkit import MonitorOrchestrator
from tests.support.training import Task


class Scripted(Task):
    """Each batch is the gradient of its step: the loss is `w . batch`."""

    def __init__(self, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0)):
        super().__init__(lambda: nn.ParameterDict({"w": nn.Parameter(torch.zeros(2))}), optimizer)

    def loss(self, batch):
        return (self.net["w"] * batch).sum()


def script(*sizes):
    """Batches for `Scripted`, with gradients of these norms."""
    return [torch.tensor([0.0, size]) for size in sizes]


def shipped(*monitors, **fields):
    """An orchestrator for shipped monitors. `when__after=0` sets `when.after` on each."""
    overrides = [f"++monitors.{m}.{key.replace('__', '.')}={value}" for m in monitors for key, value in fields.items()]
    return MonitorOrchestrator.from_preset("base", [f"+monitors=[{','.join(monitors)}]", *overrides], on_error="raise")


def firings(orchestrator):
    lines = map(json.loads, (orchestrator.run_dir / "record.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("type") == "firing"]


def fired_at(orchestrator):
    return [firing["step"] for firing in firings(orchestrator)]


def everything(task):
    """Weights, buffers and optimizer state."""
    return copy.deepcopy([task.state_dict(), [opt.state_dict()["state"] for opt in task.trainer.optimizers]])


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
