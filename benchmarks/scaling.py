"""The host's share of the work, on tensors too small to matter, and how it grows with their number."""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from benchmarks.measure import Result, host_time, wall_time
from benchmarks.rig import Tensors, fit, monitoring, on_gradients, race
from monitorkit.config.parse import parse_config
from monitorkit.engine.preflight import checked_plan
from monitorkit.hooks import STAGES
from monitorkit.loop import Loop
from monitorkit.sources.base import Sources

STEPS = {300: 200, 3_000: 30, 30_000: 7}  # by the number of tensors
BLOCK = [(8,)] * 12
MONITORS = {"grad_norm": on_gradients("l2")}
MAX_KEYS = 10_000


def growth(title: str, seconds: Mapping[int, list[float]], smallest_at_most: float | None = None) -> Iterator[Result]:
    small, medium, large = seconds
    for size, times in seconds.items():
        limit = smallest_at_most if size == small else None
        yield Result(f"{title}, {size:,} tensors", [1e3 * t for t in times], "ms", at_most=limit)
    linear = statistics.median(seconds[medium]) * large / medium
    yield Result(f"  per tensor, {large:,} against {medium:,}", [t / linear for t in seconds[large]], "x", at_most=2)


def run(backend: str) -> Iterator[Result]:
    config = parse_config(MONITORS, {"backend": backend, "max_keys": MAX_KEYS})
    stepping, compiling = {}, {}
    for size, steps in STEPS.items():
        module = Tensors([BLOCK] * (size // len(BLOCK)))
        gc.freeze()  # or a full collection, whose cost is that of the imported libraries, would pass for the plan's
        compiling[size] = [host_time(partial(checked_plan, config, Sources(Loop(module)), STAGES)) for _ in range(5)]
        gc.unfreeze()
        ours = monitoring(MONITORS, backend, max_keys=MAX_KEYS)
        stepping[size] = race(module, {"ours": ours}, steps, clock=host_time)["ours"]
    yield from growth("host time of a due step", stepping, smallest_at_most=1)
    yield from growth("compiling the plan", compiling)
    yield from limits(backend)


def limits(backend: str) -> Iterator[Result]:
    """The time of a whole fit at ten times a usual size, over that at the usual size."""
    features = {"source": "output", "stats": "first100000", "over": "run", "group_by": "module"}
    history = on_gradients("l2_zscore", group_by="tensor")
    cases: dict[str, Callable[[int], tuple[int, int, dict[str, Any]]]] = {
        "features, by batches": lambda size: (20, 30 * size, features),
        "features, by layers": lambda size: (20 * size, 30, features),
        "histories, by window": lambda size: (20, 100, history | {"window": 1000 * size}),
        "sketches, by groups": lambda size: (10 * size, 5, on_gradients("p50", group_by="tensor")),
    }
    for name, case in cases.items():
        seconds = []
        for layers, steps, monitor in map(case, (1, 10)):
            callbacks = [monitoring({"m": monitor}, backend, max_keys=MAX_KEYS)]
            seconds.append(wall_time(partial(fit, _Chain(layers), callbacks, steps, torch.ones(8, 8))))
        yield Result(f"ten times the size: {name}", [seconds[1] / seconds[0]], "x", at_most=12)


class _Chain(LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)
