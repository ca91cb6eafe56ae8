"""Where a training step's time goes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from monitorkit.devices import record_event, traits

clock = time.perf_counter

SPANS = ("step_secs", "data_secs")
TIMES = frozenset({*SPANS, "epoch_secs", "monitor_share"})

Mark = Any  # a time on the host, or an event on the device


class Stopwatch:
    """A timer of steps and of the waits for their data. Validation, checkpoints and logging fall between its spans.

    On a GPU the spans are marked by events, so they are the device's own: time in which the host fetches a batch while
    the device is still busy is no wait.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uses_events = traits(device).has_streams
        self.is_on = False
        self._window: int | None = None
        self._spans: dict[str, list[tuple[Mark, Mark]]] = {span: [] for span in SPANS}
        self._open: dict[str, Mark] = {}
        self._epoch_start = self._pause_start = self._batch_start = clock()
        self._own_secs = self._batch_secs = 0.0
        self.waited_secs = 0.0

    def _now(self) -> Mark:
        return record_event(self._device, enable_timing=True) if self._uses_events else clock()

    def _close(self, span: str, mark: Mark) -> None:
        if (start := self._open.pop(span, None)) is not None:
            self._spans[span].append((start, mark))

    def mark(self, hook: str, n: int) -> None:
        if hook == "on_train_batch_start":
            self._batch_starts(n)
        elif hook == "on_train_batch_end":
            self._batch_ends()
        elif hook in ("on_train_start", "on_train_epoch_start"):  # a resumed epoch has no start of its own
            self._epoch_start = clock()
        elif hook == "on_validation_start":
            self._open.clear()
            self._pause_start = clock()
        elif hook == "on_validation_end":
            self._epoch_start += clock() - self._pause_start

    def before_fetch(self) -> None:
        if "data_secs" not in self._open:
            self._open["data_secs"] = self._now()

    def _batch_starts(self, n: int) -> None:
        if n != self._window:
            self._window, self._spans = n, {span: [] for span in self._spans}
        self._open["step_secs"] = mark = self._now()
        self._close("data_secs", mark)
        self._batch_start = clock()

    def _batch_ends(self) -> None:
        self._close("step_secs", self._now())
        self._open.clear()  # a step that fetches its own batches has no wait apart from it
        self._batch_secs += clock() - self._batch_start

    def epoch_secs(self) -> float:
        self._open.clear()
        return clock() - self._epoch_start

    def seconds(self, span: str) -> Callable[[], float]:
        """The current step's total. Calling it waits for the device to get there, so that is left for a step later."""
        spans = list(self._spans[span])
        return lambda: sum(self._between(start, end) for start, end in spans)

    def _between(self, start: Mark, end: Mark) -> float:
        if not self._uses_events:
            return end - start
        with self.waiting():
            end.synchronize()
        return start.elapsed_time(end) / 1000

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """A host that is more than a step ahead waits here for the model's work, which is no cost of monitorkit's."""
        start = clock()
        yield
        self.waited_secs += clock() - start

    def spent(self, seconds: float, waited: float = 0.0, after_batch: bool = False) -> None:
        """Notes host time that passed within monitorkit."""
        self._own_secs += seconds - waited
        self._batch_secs += seconds * after_batch

    def take_share(self) -> float | None:
        """monitorkit's part of the host time of all batches since the last call, due and idle ones alike."""
        own, whole, self._own_secs, self._batch_secs = self._own_secs, self._batch_secs, 0.0, 0.0
        return min(own / whole, 1.0) if whole else None


def peak_memory(device: torch.device) -> int | None:
    """Bytes: the allocator's peak on CUDA, else that of the process. Neither is reset, since others may read them."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
