"""Layers that change something at each call, and keep it where no list of known places would look."""

import copy
import dataclasses
import types
import weakref
from collections import deque
from functools import lru_cache, partial

import numpy as np
import torch
import torchmetrics
from omegaconf import OmegaConf
from torch import nn

WIDTH = 8


class Stateful(nn.Module):
    """`make` gives what it holds, and `use` changes that and returns a number or a tensor that depends on it."""

    def __init__(self, make, use):
        super().__init__()
        self.inner, self.use = nn.Linear(WIDTH, WIDTH), use
        self.held = make(self)

    def forward(self, h):
        return self.inner(h) + self.use(self.held, h)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Annealer(Slotted):
    def step(self):
        return decay(self)

    def reset(self):
        self.value = 1.0


def decay(holder, h=None):
    holder.value *= 0.9
    return holder.value


def rebind(tensor, h):
    tensor.data = 0.9 * tensor.data + 0.1 * h.detach().mean()
    return tensor.mean()


def buffer(module, size=WIDTH):
    module.register_buffer("centre", torch.zeros(size))
    return module.centre


def momentum_pairs(module):
    module.key = copy.deepcopy(module.inner).requires_grad_(False)
    return module.key, list(zip(module.inner.parameters(), module.key.parameters(), strict=True))


def follow_in_place(held, h):
    key, pairs = held
    for query, own in pairs:
        own.data.lerp_(query.data, 0.5)
    return key(h)


def follow_by_rebinding(held, h):
    key, pairs = held
    for query, own in pairs:
        own.data = 0.5 * own.data + 0.5 * query.data
    return key(h)


def add_at(counts, h):
    np.add.at(counts, [0, 0, 1], 1)
    return 1 / counts[0]


def through_numpy(tensor, h):
    tensor.numpy()[0] += 1
    return tensor.sum()


def remember(queue, h):
    queue.append(h.detach().mean())
    return sum(queue)


def measure(metrics, h):
    metrics["mean"].update(h.detach().mean())
    return metrics["mean"].compute()


def closure(module):
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count / 10

    return advance


def in_a_class(module):
    class Shared(nn.Module):
        _seen = []  # noqa: RUF012

        @lru_cache(1)  # noqa: B019
        def projection(self):
            return torch.randn(WIDTH)

    return Shared()


def weakly(module):
    module.strong = nn.Identity()
    module.strong.value = 1.0
    return weakref.ref(module.strong), weakref.proxy(module.strong)


KINDS = {
    "a buffer that is rebound": (buffer, rebind),
    "a large tensor that is written to": (partial(buffer, size=10_000), lambda x, h: x[5:].add_(0.1).mean()),
    "an attribute that is rebound": (lambda _: torch.zeros(WIDTH), rebind),
    "a tensor that NumPy writes to": (buffer, through_numpy),
    "a momentum encoder": (momentum_pairs, follow_in_place),
    "a momentum encoder that is rebound": (momentum_pairs, follow_by_rebinding),
    "weights that are clamped": (lambda x: [x.inner.weight], lambda x, h: x[0].data.mul_(0.9).sum()),
    "a config": (lambda _: OmegaConf.create({"value": 1.0}), decay),
    "slots": (lambda _: Slotted(), decay),
    "a helper in a tuple": (lambda _: (types.SimpleNamespace(value=1.0),), lambda x, h: decay(x[0])),
    "an unregistered teacher": (lambda _: [nn.BatchNorm1d(WIDTH)], lambda x, h: x[0](h.detach()) + x[0].running_mean),
    "a wide batch norm": (lambda _: nn.BatchNorm1d(5000), lambda x, h: x(h[:, :1].expand(-1, 5000))[:, :1]),
    "a scripted module": (lambda _: torch.jit.script(nn.BatchNorm1d(WIDTH)), lambda x, h: x(h)),
    "spectral norm": (lambda _: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), lambda x, h: x(h)),
    "a Sobol engine": (lambda _: torch.quasirandom.SobolEngine(WIDTH, seed=0), lambda x, h: x.draw(len(h))),
    "a generator's method": (lambda _: np.random.default_rng(0).normal, lambda x, h: x()),
    "a view of an array": (lambda _: np.ones(4).reshape(2, 2), lambda x, h: np.multiply(x, 0.9, out=x)[0, 0]),
    "np.add.at": (lambda _: np.ones(4), add_at),
    "a deque": (lambda _: deque(maxlen=3), remember),
    "metrics in a dict": (lambda _: {"mean": torchmetrics.MeanMetric()}, measure),
    "a closure": (closure, lambda x, h: x()),
    "a list in a class": (in_a_class, lambda x, h: remember(x._seen, h)),
    "a method's cache": (in_a_class, lambda x, h: x.projection()),
    "a helper with step and reset": (lambda _: Annealer(), lambda x, h: x.step()),
    "weak references": (weakly, lambda x, h: decay(x[0]()) + decay(x[1])),
}
