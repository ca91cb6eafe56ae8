"""The memory of the autopsy and the doctor: the most that tensors hold at once on the training device."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

import monitorkit
from benchmarks.footprint import footprint
from benchmarks.measure import DEVICE, Result


def peak(
    model: nn.Module, shape: tuple[int, ...], preset: str | None, micro_batches: int = 1, nan_step: int | None = None
) -> int:
    """Over three steps, beyond the weights."""
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.01)

    def loss_of(x: Tensor) -> Tensor:
        return model(x).square().mean()

    def train() -> None:
        for step in range(3):
            for index in range(1, micro_batches + 1):
                x = torch.rand(shape, device=DEVICE)
                x[0] *= torch.nan if step == nan_step else 1
                (loss := monitor.step(x) if monitor else loss_of(x)).backward()
                if monitor:
                    monitor.observe(loss, last=index == micro_batches)
            optimizer.step()
            optimizer.zero_grad()

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        monitor = preset and stack.enter_context(monitorkit.attach(model, optimizer, preset, dir=folder, step=loss_of))
        return footprint(train).peak_bytes


def run(backend: str) -> Iterator[Result]:
    if backend != "torch":
        return
    wide = nn.Sequential(nn.AvgPool1d(256), nn.Linear(64, 4))
    few, many = (peak(wide, (16, 16384), "autopsy", micro_batches) for micro_batches in (3, 30))
    # On a CPU, the state of the random generator that each one keeps counts too.
    yield Result("what a further micro-batch adds, in batches", [(many - few) / 27 / 2**20], "x", at_most=0.05)

    deep = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24)))
    gradients = sum(parameter.nbytes for parameter in deep.parameters())
    healthy, replayed = (peak(deep, (4, 512), "autopsy", nan_step=step) for step in (None, 1))
    yield Result("what a replay adds, in sets of gradients", [(replayed - healthy) / gradients], "x", at_most=1.2)

    narrow = nn.Sequential(*(nn.Sequential(nn.Linear(20, 20), nn.Tanh()) for _ in range(8)))
    convolutions = nn.Sequential(*(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()) for _ in range(6)))
    for name, model, shape in (("a narrow MLP", narrow, (32768, 20)), ("a CNN", convolutions, (16, 16, 64, 64))):
        bare, watched = (peak(model, shape, preset) for preset in (None, "doctor"))
        yield Result(f"what the doctor adds to the peak of {name}", [watched / bare - 1], "x", at_most=0.5)
