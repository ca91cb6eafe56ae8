"""What a sink is, and what it receives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from monitorkit.config.spec import MonitorSpec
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
    """One time that a rule fired.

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

    @property
    def is_empty(self) -> bool:
        return not self.tensors and all(value is None for column in self.columns.values() for value in column)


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

    def note_interruption(self) -> None:
        """Is told that the reports which follow are of periods that an exception has cut short."""

    def close(self) -> None:
        """Called when that `fit`, `validate`, `test` or `predict` ends."""


def describe(report: Report, firing: Firing) -> str:
    """A firing in words."""
    rule = report.job.spec.rule
    assert rule is not None
    if firing.threshold is None:
        stat = report.job.spec.tested
        finding = f"{stat.plain.key if stat else rule.stat} is {firing.value}, which is not finite"
    else:
        side = "above" if firing.value > firing.threshold else "below"
        finding = f"{rule.stat} is {firing.value:.4g}, {side} {firing.threshold:g}"
    blamed = "most of all" if firing.threshold is not None else "including"
    where = firing.group + (f" ({blamed} {firing.layer})" if firing.layer else "")
    where += f" on rank {firing.rank}" if firing.rank is not None else ""
    outcome = " The step was skipped." if firing.skipped else " The gradients were clipped." * ("clip" in rule.then)
    # A hint about a threshold would misdiagnose a NaN.
    is_apt = firing.threshold is not None or (rule.above is None and rule.below is None)
    hint = f" {rule.hint}" if rule.hint and is_apt else ""
    return f"{report.job.label} fired at step {report.step} in {where}: {finding}.{outcome}{hint}"
