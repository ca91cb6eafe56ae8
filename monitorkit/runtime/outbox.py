"""Gets a step's results off the device in one copy, and hands them over once that copy has landed."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit.devices import Download
from monitorkit.plan.groups import TOTAL
from monitorkit.plan.job import Job
from monitorkit.rules.rule import Verdict
from monitorkit.runtime.track import Result
from monitorkit.sinks.base import Cell, Firing, Histogram, Report


class _Entry(NamedTuple):
    job: Job
    step: int
    result: Result

    def tensors(self) -> Iterator[Tensor]:
        for reading in self.result.readings.values():
            yield from reading
        for by_stat in self.result.tensors.values():
            yield from by_stat.values()
        yield from self.result.verdict or ()
        if self.result.suspect is not None:
            yield self.result.suspect


class Outbox:
    def __init__(self, deliver: Callable[[list[Report]], None]) -> None:
        self._deliver = deliver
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
            tensors = [tensor for entry in entries for tensor in entry.tensors()]
            # As bytes, so that one copy serves all dtypes; the widest go first, which keeps each one aligned.
            order = sorted(range(len(tensors)), key=lambda i: -tensors[i].element_size())
            parts = [_as_bytes(tensors[i]) for i in order] or [torch.empty(0, dtype=torch.uint8)]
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
        tensors = [tensor for entry in entries for tensor in entry.tensors()]
        chunks = download.wait().split([tensors[i].nbytes for i in order] or 1)
        for i, chunk in zip(order, chunks, strict=False):
            tensors[i] = chunk.view(tensors[i].dtype).view(tensors[i].shape)
        on_host = iter(tensors)
        self._deliver([report for entry in entries for report in _reports(entry, on_host)])


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _reports(entry: _Entry, on_host: Iterator[Tensor]) -> list[Report]:
    columns = {key: _column(next(on_host), next(on_host)) for key in entry.result.readings}
    tensors = {group: {stat: next(on_host).clone() for stat in stats} for group, stats in entry.result.tensors.items()}
    job, result = entry.job, entry.result
    if result.verdict is None:
        return [Report(job, entry.step, job.groups, columns, tensors)]
    verdict = Verdict(*(next(on_host) for _ in result.verdict))
    suspect = None if result.suspect is None else job.suspects[int(next(on_host).numpy())].name
    firing = _firing(job, verdict, suspect) if verdict.fired.tolist() else None
    count = [Report(job, entry.step, (TOTAL,), {"fired": [int(verdict.firings.numpy())]})] if columns else []
    return [Report(job, entry.step, job.groups, columns, tensors, firing), *count] if columns or firing else []


def _firing(job: Job, verdict: Verdict, suspect: str | None) -> Firing:
    rule = job.spec.rule
    assert rule is not None
    host: dict[str, Any] = {name: value.tolist() for name, value in verdict._asdict().items()}
    value, group = host["value"], job.groups[host["group"]]
    threshold = rule.above if rule.above is not None and value > rule.above else rule.below
    return Firing(
        group=group,
        layer=suspect if group == TOTAL else None,
        value=value,
        threshold=threshold if math.isfinite(value) else None,
        firings=host["firings"],
        skipped=host["skip"],
        level_changed=host["level_changed"],
        exhausted=host["exhausted"],
    )


def _column(values: Tensor, known: Tensor) -> list[Cell]:
    cells = values.tolist() if values.dim() == 1 else [Histogram.from_row(row) for row in values.tolist()]
    return [cell if ok else None for cell, ok in zip(cells, known.tolist(), strict=True)]
