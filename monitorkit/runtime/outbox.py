"""Gets a step's results off the device in one copy, and hands them over once that copy has landed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from monitorkit.devices import CPU, Download
from monitorkit.plan.job import Job
from monitorkit.runtime.reports import Result, to_reports
from monitorkit.sinks.base import Report


class _Entry(NamedTuple):
    job: Job
    step: int
    result: Result


class Outbox:
    def __init__(
        self, deliver: Callable[[list[Report]], None], waiting: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._deliver = deliver
        self._waiting_for_device = waiting
        self._waiting: list[_Entry] = []
        self._in_flight: tuple[list[_Entry], list[int], Download] | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def post(self, job: Job, step: int, result: Result) -> None:
        self._waiting.append(_Entry(job, step, result))

    def end_step(self) -> None:
        """Delivers the previous step's results and sends off this step's, without waiting for them."""
        self._collect()
        if self._waiting:
            entries, self._waiting = self._waiting, []
            tensors = [tensor for entry in entries for tensor in entry.result.device_tensors()]
            # As bytes, so that one copy serves all dtypes; the widest go first, which keeps each one aligned.
            order = sorted(range(len(tensors)), key=lambda i: -tensors[i].element_size())
            parts = [_as_bytes(tensors[i]) for i in order] or [torch.empty(0, dtype=torch.uint8, device=CPU)]
            download = Download(torch.cat(parts))
            self._in_flight = entries, order, download
            if not download.deferred:
                self._collect()

    def flush(self) -> None:
        """Delivers everything, waiting for the device if need be."""
        self.end_step()
        self._collect()

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (entries, order, download), self._in_flight = self._in_flight, None
        tensors = [tensor for entry in entries for tensor in entry.result.device_tensors()]
        with self._waiting_for_device():
            landed = download.wait()
        chunks = landed.split([tensors[i].nbytes for i in order] or 1)
        for i, chunk in zip(order, chunks, strict=False):
            tensors[i] = chunk.view(tensors[i].dtype).view(tensors[i].shape)
        on_host = iter(tensors)
        self._deliver([report for entry in entries for report in to_reports(*entry, on_host)])


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
