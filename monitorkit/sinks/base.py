"""What sinks receive."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from monitorkit.plan.job import Job


class Histogram(NamedTuple):
    """Counts in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]

    @classmethod
    def from_row(cls, row: Sequence[float]) -> "Histogram":
        return cls(row[0], row[1], [int(count) if math.isfinite(count) else 0 for count in row[2:]])

    @property
    def edges(self) -> list[float]:
        bins = len(self.counts)
        return [self.low + (self.high - self.low) * i / bins for i in range(bins + 1)]


Cell = float | str | Histogram | None


@dataclass(frozen=True)
class Firing:
    """
    Attributes:
        layer: For the group `total`, the layer that adds most to it.
        rank: The one whose own data was worst, where that can be known.
        threshold: The one that was crossed, or `None` for a non-finite value.
        firings: How many there have been, this one included.
    """

    group: str
    layer: str | None
    rank: int | None
    value: float
    threshold: float | None
    firings: int
    skipped: bool
    level_changed: bool
    exhausted: bool


@dataclass(frozen=True)
class Report:
    """One job's results for one step, on the host: a column per stat, with `None` where a group has no value."""

    job: Job
    step: int
    groups: tuple[str, ...]
    columns: dict[str, list[Cell]]
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    firing: Firing | None = None
    is_count: bool = False  # of a rule's firings

    @property
    def is_table(self) -> bool:
        return "table" in self.job.spec.to and bool(self.columns) and not self.is_count

    def items(self) -> Iterator[tuple[str, float | str | Histogram]]:
        """Each key that has a value."""
        for stat, column in self.columns.items():
            prefix = f"{self.job.label}/{stat}/"
            for group, value in zip(self.groups, column, strict=True):
                if value is not None:
                    yield prefix + group, value

    @property
    def is_empty(self) -> bool:
        return not self.tensors and all(value is None for column in self.columns.values() for value in column)


class Sink(Protocol):
    name: str

    def write(self, reports: Sequence[Report]) -> None: ...


def chart_rows(reports: Sequence[Report]) -> Iterator[tuple[int, dict[str, float], dict[str, Histogram]]]:
    """The values that are bound for charts: for each step, its numbers and its histograms."""
    rows: dict[int, tuple[dict[str, float], dict[str, Histogram]]] = {}
    for report in reports:
        if "charts" in report.job.spec.to:
            numbers, histograms = rows.setdefault(report.step, ({}, {}))
            for key, value in report.items():
                if isinstance(value, Histogram):
                    histograms[key] = value
                elif not isinstance(value, str):
                    numbers[key] = float(value)
    return ((step, *row) for step, row in rows.items() if any(row))
