"""What sinks receive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from monitorkit.plan.job import Job


@dataclass(frozen=True)
class Report:
    """One job's results for one step, on the host: a column per stat, with `None` where a group has no value."""

    job: Job
    step: int
    groups: tuple[str, ...]
    columns: dict[str, list[float | None]]

    def items(self) -> Iterator[tuple[str, float]]:
        """Each key that has a value."""
        for stat, column in self.columns.items():
            prefix = f"{self.job.label}/{stat}/"
            for group, value in zip(self.groups, column, strict=True):
                if value is not None:
                    yield prefix + group, value

    @property
    def is_empty(self) -> bool:
        return all(value is None for column in self.columns.values() for value in column)


class Sink(Protocol):
    name: str

    def write(self, reports: Sequence[Report]) -> None: ...


def chart_rows(reports: Sequence[Report]) -> dict[int, dict[str, float]]:
    """The values that are bound for charts, as one row per step."""
    rows: dict[int, dict[str, float]] = {}
    for report in reports:
        if "charts" in report.job.spec.to and not report.is_empty:
            rows.setdefault(report.step, {}).update(report.items())
    return rows
