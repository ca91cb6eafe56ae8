"""Clocks, meters and results. A meter runs a piece of work and returns what it cost."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
MIB = 2**20
_HEAD_START_CYCLES = 20_000_000  # about 10 ms

Work = Callable[[], object]


def now() -> float:
    """The time once the device has caught up."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def wall_time(work: Work) -> float:
    """Seconds from an idle device to an idle device."""
    start = now()
    work()
    return now() - start


def host_time(work: Work) -> float:
    """Seconds until `work` returns, whatever it has left queued on the device."""
    start = now()
    work()
    return time.perf_counter() - start


def device_time(work: Work) -> float:
    """Seconds for which `work` holds up the device when the host runs ahead of it, as it does in training."""
    if not ON_GPU:
        return wall_time(work)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


@contextmanager
def syncs_forbidden() -> Iterator[None]:
    """On a GPU, makes it an error for an op to wait for the device."""
    if not ON_GPU:
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def ratios(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Step by step, so that a busy moment on the machine slows both sides alike."""
    return [a / b for a, b in zip(times, baseline, strict=True)]


def target(*, cpu: float | None = None, gpu: float | None = None) -> float | None:
    return gpu if ON_GPU else cpu


@dataclass(frozen=True)
class Result:
    """Printed as the samples' median and quartiles, beside the target. Without samples, the unit says why."""

    name: str
    samples: Sequence[float]
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        if not self.samples:
            return f"{self.name:<58}{self.unit}"
        median = statistics.median(self.samples)
        spread = verdict = ""
        if len(self.samples) > 1:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
            spread = f"({_figure(low)} to {_figure(high)})"
        if self.at_most is not None:
            verdict = f"target <= {self.at_most:g}: {'met' if median <= self.at_most else 'MISSED'}"
        elif self.at_least is not None:
            verdict = f"target >= {self.at_least:g}: {'met' if median >= self.at_least else 'MISSED'}"
        return f"{self.name:<58}{_figure(median):>9} {self.unit:<8}{spread:<22}{verdict}".rstrip()


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
