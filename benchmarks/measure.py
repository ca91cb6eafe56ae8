"""Clocks, memory meters and results."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 2**20


def now() -> float:
    """The time once the device has caught up."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def ratios(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Step by step, so that a busy moment on the machine slows both sides alike."""
    return [a / b for a, b in zip(times, baseline, strict=True)]


def peak_memory(work: Callable[[], object]) -> int:
    """The most bytes that `work` held at once, beyond those in use before it."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    assert profiler.profiler is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), default=0)


@dataclass(frozen=True)
class Result:
    """Printed as the samples' median and quartiles, beside the target."""

    name: str
    samples: Sequence[float]
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        median = statistics.median(self.samples)
        spread = verdict = ""
        if len(self.samples) > 1:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
            spread = f"({low:.3g} to {high:.3g})"
        if self.at_most is not None:
            verdict = f"target <= {self.at_most:g}: {'met' if median <= self.at_most else 'MISSED'}"
        elif self.at_least is not None:
            verdict = f"target >= {self.at_least:g}: {'met' if median >= self.at_least else 'MISSED'}"
        return f"{self.name:<54}{median:>9.3g} {self.unit:<8}{spread:<22}{verdict}".rstrip()
