"""A result on the device, and the reports that it becomes once its tensors are on the host."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from monitorkit.plan.groups import TOTAL
from monitorkit.plan.job import Job
from monitorkit.rules.rule import Verdict
from monitorkit.runtime.measuring import Column
from monitorkit.sinks.base import Cell, Firing, Histogram, Report
from monitorkit.stats.catalog import Finding
from monitorkit.stats.reading import Reading


@dataclass
class Result:
    """
    Attributes:
        columns: A value per group, by the stat's key.
        tensors: Whole vectors or features for a file, by group and stat.
        suspect: The index, among the job's `suspects`, of the layer that adds most to the tested total.
        rank: The rank with the worst data of its own, or -1.
        is_logged: False for a reading between logged ones, of which only a firing is reported.
        is_repeat: The step has had a reading already.
    """

    columns: dict[str, Column] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    verdict: Verdict | None = None
    suspect: Tensor | None = None
    rank: Tensor | None = None
    is_logged: bool = True
    is_repeat: bool = False

    def device_tensors(self) -> Iterator[Tensor]:
        """In the order in which `to_reports` takes their copies."""
        for column in self.columns.values():
            yield from column if isinstance(column, Reading) else ()
        for by_stat in self.tensors.values():
            yield from by_stat.values()
        yield from self.verdict or ()
        yield from (index for index in (self.suspect, self.rank) if index is not None)


def to_reports(job: Job, step: int, result: Result, on_host: Iterator[Tensor]) -> list[Report]:
    columns = {
        key: _cells(next(on_host), next(on_host)) if isinstance(column, Reading) else column
        for key, column in result.columns.items()
    }
    tensors = {group: {stat: next(on_host).clone() for stat in stats} for group, stats in result.tensors.items()}
    if result.is_logged and any(isinstance(stat.stat, Finding) for stat in job.spec.stats):
        columns = _with_findings(job, columns)
    if result.verdict is None:
        return [Report(job, step, job.groups, columns, tensors)]

    verdict: dict[str, Any] = {name: next(on_host).tolist() for name in Verdict._fields}
    suspect = None if result.suspect is None else job.suspects[next(on_host).numpy()].name
    rank = -1 if result.rank is None else int(next(on_host).numpy())
    firing = _firing(job, verdict, suspect, rank) if verdict["fired"] else None
    reports = [Report(job, step, job.groups, columns, tensors, firing)] if result.is_logged or firing else []
    if result.is_logged or (firing and not result.is_repeat):
        reports.append(Report(job, step, (TOTAL,), {"fired": [verdict["firings"]]}, is_count=True))
    return reports


def _cells(values: Tensor, known: Tensor) -> list[Cell]:
    cells = values.tolist() if values.dim() == 1 else [Histogram.from_row(row) for row in values.tolist()]
    return [cell if ok else None for cell, ok in zip(cells, known.tolist(), strict=True)]


def _with_findings(job: Job, columns: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
    """The monitor's own columns, without those that were only measured for its findings."""
    shown: dict[str, list[Cell]] = {}
    for stat in job.spec.stats:
        if isinstance(finding := stat.stat, Finding):
            rows = zip(*(columns[key] for key in finding.inputs), strict=True)
            shown[stat.key] = [finding.explain(dict(zip(finding.inputs, row, strict=True))) for row in rows]
        else:
            shown[stat.key] = columns[stat.key]
    return shown


def _firing(job: Job, verdict: dict[str, Any], suspect: str | None, rank: int) -> Firing:
    rule = job.spec.rule
    assert rule is not None
    value, group = verdict["value"], job.groups[verdict["group"]]
    threshold = rule.above if rule.above is not None and value > rule.above else rule.below
    return Firing(
        group=group,
        layer=suspect if group == TOTAL else None,
        rank=rank if rank >= 0 else None,
        value=value,
        threshold=threshold if math.isfinite(value) else None,
        firings=verdict["firings"],
        skipped=verdict["skip"],
        level_changed=verdict["level_changed"],
        exhausted=verdict["exhausted"],
    )
