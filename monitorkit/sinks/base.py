"""What a sink is, and what it receives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from monitorkit.config.spec import MonitorSpec
from monitorkit.plan.job import Job
from monitorkit.report.assessment import Assessment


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
    """One time that a rule fired.

    Attributes:
        layer: For the group `total`, the layer that adds most to it.
        rank: The one whose own data was worst, where that can be known.
        threshold: The one that was crossed, or `None` for a non-finite value.
        firings: How many there have been, this one included.
        kind, severity, text: Those of its finding.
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
    kind: str
    severity: str
    text: str


@dataclass(frozen=True)
class Report:
    """One job's results for one step, on the host: a column per stat, with `None` where a group has no value.

    Attributes:
        is_empty: It holds no value at all.
        unlogged: Between logged steps there are no columns. This gives them, for a step at which a rule fires.
    """

    job: Job
    step: int
    groups: tuple[str, ...]
    columns: dict[str, list[Cell]]
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    firing: Firing | None = None
    is_count: bool = False  # of a rule's firings
    is_empty: bool = False
    unlogged: Callable[[], "Report"] | None = None

    @property
    def is_table(self) -> bool:
        return "table" in self.job.spec.to and bool(self.columns) and not self.is_count

    @property
    def message(self) -> str:
        assert self.firing is not None
        return f"{self.job.label}: {self.firing.text}"


class Sink:
    """Where results go. A sink of your own implements `log`, and `close` if it needs to.

    Sinks are called on the training thread of rank 0. One that fails is named in a warning, and training goes on.
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    def open(self, monitors: Sequence[MonitorSpec]) -> None:
        """Called before the first step of each `fit`, `validate`, `test` or `predict`."""

    def log(self, step: int, values: Mapping[str, float | Histogram]) -> None:
        """Takes one step's values of the monitors that go `to: charts`, by key."""

    def write(self, reports: Sequence[Report]) -> None:
        """Takes the reports of all monitors, with their tables, tensors and firings."""

    def link_incident(self, folder: Path, text: str) -> None:
        """Is told of an incident that has been written."""

    def note_unchecked(self, monitor: str, reason: str) -> None:
        """Is told why a rule cannot be tested in this run."""

    def note_end(self, state: str) -> None:
        """Is told that training has `finished`, or been `interrupted`."""

    def conclude(self, assessment: Assessment) -> None:
        """Then takes its findings."""

    def note_interruption(self) -> None:
        """Is told that the reports which follow are of periods that an exception has cut short."""

    def close(self) -> None:
        """Called when that `fit`, `validate`, `test` or `predict` ends."""
