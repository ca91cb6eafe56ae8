"""Gets a step's readings off the device in one copy, and hands them over once that copy has landed."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import torch

from monitorkit.devices import Download
from monitorkit.plan.job import Job
from monitorkit.runtime.track import Readings
from monitorkit.sinks.base import Report


class _Entry(NamedTuple):
    job: Job
    step: int
    readings: Readings


class Outbox:
    def __init__(self, deliver: Callable[[list[Report]], None]) -> None:
        self._deliver = deliver
        self._waiting: list[_Entry] = []
        self._in_flight: tuple[list[_Entry], Download] | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def post(self, job: Job, step: int, readings: Readings) -> None:
        self._waiting.append(_Entry(job, step, readings))

    def end_step(self) -> None:
        """Delivers the previous step's readings and sends off this step's, without waiting for them."""
        self._collect()
        if self._waiting:
            entries, self._waiting = self._waiting, []
            readings = [reading for entry in entries for reading in entry.readings.values()]
            values = torch.cat([reading.value for reading in readings])
            known = torch.cat([reading.known for reading in readings])
            download = Download(torch.stack([values, known.double()]))
            self._in_flight = entries, download
            if not download.deferred:
                self._collect()

    def flush(self) -> None:
        """Delivers everything, waiting for the device if need be."""
        self.end_step()
        self._collect()

    def _collect(self) -> None:
        if self._in_flight is not None:
            (entries, download), self._in_flight = self._in_flight, None
            values, known = download.wait().tolist()
            cells = (value if ok else None for value, ok in zip(values, known, strict=True))
            self._deliver([_report(entry, cells) for entry in entries])


def _report(entry: _Entry, cells: Iterator[float | None]) -> Report:
    columns = {key: list(islice(cells, len(entry.job.groups))) for key in entry.readings}
    return Report(entry.job, entry.step, entry.job.groups, columns)
