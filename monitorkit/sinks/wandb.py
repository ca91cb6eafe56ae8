"""Weights & Biases."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from monitorkit.config.spec import MonitorSpec
from monitorkit.messages import RateLimit, log
from monitorkit.plan.layers import TOTAL
from monitorkit.sinks.base import Firing, Histogram, Report, Sink
from monitorkit.sinks.console import table_of, text_of

_ALERT_GAP_SECS = 600
_FIRST_TABLES = 16


class WandbSink(Sink):
    """Charts, tables and alerts in a W&B run.

    Args:
        run: Gives the run, which a logger may start only when it is first needed.
        log_row: Logs some values at a step, as the loop logs its own.
        prefix: What `log_row` puts before each key.
        axis: The metric under which `log_row` puts the step.
    """

    name = "WandbLogger"

    def __init__(
        self, run: Callable[[], Any], log_row: Callable[[dict[str, Any], int], None], prefix: str, axis: str
    ) -> None:
        self._run = run
        self._log_row = log_row
        self._prefix = prefix
        self._axis = axis
        self._defined: set[str] = set()
        self._latest: dict[str, Report] = {}  # of each monitor that has a value per layer
        self._last_step = 0
        self._tables: Counter[str] = Counter()
        self._held_tables: dict[str, Report] = {}
        self._alerts = RateLimit(_ALERT_GAP_SECS)

    def open(self, monitors: Sequence[MonitorSpec]) -> None:
        resolved = {spec.name: spec.resolved() for spec in monitors}
        self._run().config.update({"monitors": resolved}, allow_val_change=True)

    def log(self, step: int, values: Mapping[str, float | Histogram]) -> None:
        import wandb  # slow to import, and loaded already by the run

        row: dict[str, Any] = dict(values)
        for key, value in values.items():
            if isinstance(value, Histogram):
                row[key] = wandb.Histogram(np_histogram=(np.array(value.counts), np.array(value.edges)))
        # A logger sets the x-axis only for a run that it created. Exact names, since globs may lose to the user's.
        for key in row.keys() - self._defined:
            head, star, _ = (self._prefix + key).partition("*")  # W&B takes one only as a glob's last character
            self._run().define_metric(head + star, step_metric=self._axis)
            self._defined.add(key)
        self._log_at(row, step)

    def _log_at(self, row: dict[str, Any], step: int) -> None:
        self._last_step = step
        self._log_row(row, step)

    def write(self, reports: Sequence[Report]) -> None:
        for report in reports:
            if report.is_table:
                self._offer_table(report)
            if (
                "charts" in report.job.spec.to
                and len(report.groups) - (TOTAL in report.groups) > 1
                and not report.is_empty
            ):
                self._latest[report.job.label] = report
            if report.firing is not None:
                self._on_firing(report, report.firing)

    def _offer_table(self, report: Report) -> None:
        """Each table is a file, so after a monitor's first ones they go out at doubling intervals, and at the end."""
        key = f"{report.job.label}/{'functions' if report.job.own_read.probe.function else 'table'}"
        self._tables[key] += 1
        self._held_tables.pop(key, None)
        if (count := self._tables[key]) <= _FIRST_TABLES or count.bit_count() == 1:
            self._log_table(key, report, report.step)
        else:
            self._held_tables[key] = report

    def _log_table(self, key: str, report: Report, step: int) -> None:
        import wandb

        header, rows = table_of(report)
        if len(rows) > wandb.Table.MAX_ROWS:
            log.warning("W&B shows %d rows of %s; the local record has all.", wandb.Table.MAX_ROWS, report.job.label)
        # W&B refuses a column of mixed types.
        is_mixed = [len({*map(type, column)} - {NoneType}) > 1 for column in zip(*rows, strict=True)]
        data = [[text_of(cell) if is_mixed[i] else cell for i, cell in enumerate(row)] for row in rows]
        self._log_at({key: wandb.Table(columns=[*header], data=data)}, step)

    def close(self) -> None:
        """Logs one chart per monitor of its last values, with the layers in model order."""
        import wandb

        for key, report in self._held_tables.items():
            self._log_table(key, report, max(report.step, self._axis_now()))
        for label, report in self._latest.items():
            layers = [(i, group) for i, group in enumerate(report.groups) if group != TOTAL]
            rows: list[Any] = [
                [depth, layer, stat, value]
                for stat, column in report.columns.items()
                for depth, (i, layer) in enumerate(layers)
                if isinstance(value := column[i], float) and math.isfinite(value)
            ]
            if rows:
                table = wandb.Table(columns=["depth", "layer", "stat", "value"], data=rows)
                chart: Any = wandb.plot.line(table, "depth", "value", "stat", f"{label} by depth, step {report.step}")
                self._log_row({f"by_depth/{label}": chart}, max(report.step, self._axis_now()))

    def _axis_now(self) -> int:
        """What is logged at the end must not turn the axis back: later rows and the run's summary inherit it."""
        return max(self._last_step, int(self._run().summary.get(self._axis) or 0))

    def link_incident(self, folder: Path, text: str) -> None:
        self._run().summary[f"incidents/{folder.name}"] = f"{text} {folder}"

    def _on_firing(self, report: Report, firing: Firing) -> None:
        run, label = self._run(), report.job.label
        # The charted count only moves on logged steps.
        run.summary[f"{self._prefix}{label}/fired/total"] = firing.firings
        if "alert" in report.job.spec.actions and (text := self._alerts.admit(label, report.message)):
            run.alert(title=_cut(f"monitorkit: {label}", 63), text=_cut(text, 4095), level="WARN")


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
