"""A plain loop whose truth is noted beside what monitorkit says of it."""

import math

import pytest
import torch
from torch import nn

import monitorkit
from tests.support.training import series

NORM = "grad_norm/l2/total"
GUARDED_NORM = ["+monitors=[grad_norm,skip_nonfinite]", "monitorkit.every=1"]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def loss_of(model):
    return (model(torch.randn(6, 4)) - 1).square().mean()


def norm_of(parameters, scale=1.0):
    norm = math.sqrt(sum(p.grad.double().square().sum().item() for p in parameters if p.grad is not None))
    return pytest.approx(norm / scale, rel=1e-5, nan_ok=True)


def attach(model, optimizer=None, overrides=GUARDED_NORM, **options):
    return monitorkit.attach(model, optimizer, "base", overrides, **{"on_error": "raise"} | options)


def recorded(key=NORM):
    return series(".").get(key, {})


def alarms():
    return [finding["text"] for finding in monitorkit.findings(".") if finding["severity"] != "note"]


def copy_of(model):
    return [p.detach().clone() for p in model.parameters()]


def moved(model, before):
    return [not torch.equal(p, old) for p, old in zip(model.parameters(), before, strict=True)]
