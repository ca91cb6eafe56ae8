"""Whether `guarded` costs a healthy run with heavy tails anything, and whether it rescues a corrupt one.

Each task is trained twice from one seed. A score is from 0 to 1, and higher is better.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from benchmarks.measure import Result
from benchmarks.rig import fit, preset

_ARMED, _STEPS, _SEEDS = 300, 1200, (0, 1)
_FEATURES = 8
_TRUTH = torch.randn(2, _FEATURES, 3, generator=torch.Generator().manual_seed(0))
_HELD_OUT = torch.randn(2048, _FEATURES, generator=torch.Generator().manual_seed(1))


class Task(NamedTuple):
    """The loss of a network with 16 outputs at a step, and its score at the end."""

    name: str
    loss: Callable[[nn.Module, int], Tensor]
    score: Callable[[nn.Module], Tensor]


def _regression(net: nn.Module, head: int = 0, samples: int = 32, scale: float = 1.0) -> Tensor:
    x = torch.randn(samples, _FEATURES)
    return F.mse_loss(net(x)[:, 3 * head : 3 * head + 3], scale * x @ _TRUTH[head] + 0.1 * torch.randn(samples, 3))


def _explained(net: nn.Module, head: int = 0, scale: float = 1.0) -> Tensor:
    wanted = scale * _HELD_OUT @ _TRUTH[head]
    error = F.mse_loss(net(_HELD_OUT)[:, 3 * head : 3 * head + 3], wanted)
    return (1 - error / wanted.var()).nan_to_num(0).clamp(min=0)


def _new_task(name: str, scale: float) -> Task:
    def loss(net: nn.Module, step: int) -> Tensor:
        is_new = step > _ARMED and step % 4 == 0
        return _regression(net, 1) if is_new else _regression(net, scale=scale)

    return Task(name, loss, lambda net: _explained(net, 1))


def _bandit(net: nn.Module, step: int) -> Tensor:
    policy = torch.distributions.Categorical(logits=net(torch.ones(2, _FEATURES) / 4))
    arm = policy.sample()
    reward = (arm == 3) & (torch.rand(2) < 0.3)
    return -(policy.log_prob(arm) * (reward + 0.01 * torch.randn(2))).mean()


def _rare_class(net: nn.Module, step: int) -> Tensor:
    is_rare = torch.rand(16) < 0.005
    return F.cross_entropy(net(torch.randn(16, _FEATURES) + 2 * is_rare[:, None])[:, :2], is_rare.long())


def _corrupt(weight: float, share: float, early: float = 1.0) -> Task:
    def loss(net: nn.Module, step: int) -> Tensor:
        is_corrupt = bool(torch.rand(()) < share) and step > _ARMED
        # The second task begins with the damage, so a run that has stopped learning shows.
        sound = _regression(net, int(step > _ARMED))
        return sound * (weight if is_corrupt else early if step == 20 else 1.0)

    name = f"{share:.0%} of batches times {weight:g}" + ", after an early spike" * (early > 1)
    return Task(name, loss, lambda net: _explained(net, 1))


HEALTHY = (
    _new_task("a task that joins in one batch of four", 1.0),
    _new_task("the same, far larger than any before it", 0.03),
    Task("a bandit with sparse rewards", _bandit, lambda net: net(torch.ones(_FEATURES) / 4).softmax(0)[3]),
    Task("a class in 0.5% of samples", _rare_class, lambda net: net(_HELD_OUT + 2)[:, :2].argmax(1).float().mean()),
    Task("a last batch of one sample", lambda net, step: _regression(net, samples=64 if step % 20 else 1), _explained),
)
CORRUPT = (
    _corrupt(math.nan, 0.03),
    _corrupt(1e4, 0.03),
    _corrupt(1e6, 0.03),
    _corrupt(1e6, 0.25),
    _corrupt(1e6, 0.03, early=30.0),
)


class Learner(LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.net = nn.Linear(_FEATURES, 16)
        nn.init.zeros_(self.net.weight)
        nn.init.zeros_(self.net.bias)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        return self.task.loss(self.net, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def score(task: Task, seed: int, is_guarded: bool) -> float:
    guards = [preset("guarded", "torch", f"monitors.skip_spikes.when.after={_ARMED}")] if is_guarded else []
    torch.manual_seed(seed)
    fit(learner := Learner(task), guards, _STEPS, accelerator="cpu")
    with torch.no_grad():
        return task.score(learner.net).item()


def run(backend: str) -> Iterator[Result]:
    for task in (*HEALTHY, *CORRUPT) if backend == "torch" else ():
        plain, guarded = (min(score(task, seed, is_guarded) for seed in _SEEDS) for is_guarded in (False, True))
        wanted = round(plain - 0.01, 2) if task in HEALTHY else 0.99
        yield Result(f"{task.name}: {plain:.3f} unguarded", [guarded], "guarded", at_least=wanted)
