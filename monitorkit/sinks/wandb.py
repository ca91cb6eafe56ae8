"""Weights & Biases."""

import math
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger

from monitorkit import compat
from monitorkit.config.spec import MonitorSpec
from monitorkit.messages import log
from monitorkit.plan.groups import TOTAL
from monitorkit.rules.alarms import RateLimit, describe
from monitorkit.sinks.base import Firing, Report, chart_rows
from monitorkit.sinks.tables import table_of, text_of

_ALERT_GAP_SECS = 600


class WandbSink:
    name = "WandbLogger"

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger
        self._defined: set[str] = set()
        self._latest: dict[str, Report] = {}  # of each monitor that has a value per layer
        self._alerts = RateLimit(_ALERT_GAP_SECS)

    def record_config(self, specs: Sequence[MonitorSpec]) -> None:
        monitors = {spec.name: spec.resolved() for spec in specs}
        self._logger.experiment.config.update({"monitors": monitors}, allow_val_change=True)

    def write(self, reports: Sequence[Report]) -> None:
        import wandb  # slow to import, and loaded already by the logger

        for step, numbers, histograms in chart_rows(reports):
            native = {
                key: wandb.Histogram(np_histogram=(np.array(h.counts), np.array(h.edges)))
                for key, h in histograms.items()
            }
            row: dict[str, Any] = numbers | native
            # Lightning sets the x-axis only for a run that it created. Exact names, since globs may lose to the user's.
            for key in row.keys() - self._defined:
                name = compat.wandb_key(self._logger, key)
                self._logger.experiment.define_metric(name, step_metric=compat.wandb_axis(self._logger))
                self._defined.add(key)
            self._logger.log_metrics(row, step=step)
        for report in reports:
            if report.is_table:
                header, rows = table_of(report)
                if len(rows) > wandb.Table.MAX_ROWS:
                    log.warning(
                        "W&B shows %d rows of %s; the local record has all.", wandb.Table.MAX_ROWS, report.job.label
                    )
                # W&B refuses a column of mixed types.
                mixed = {
                    i for i, column in enumerate(zip(*rows, strict=True)) if len({*map(type, column)} - {NoneType}) > 1
                }
                data = [[text_of(cell) if i in mixed else cell for i, cell in enumerate(row)] for row in rows]
                table: Any = wandb.Table(columns=[*header], data=data)
                self._logger.log_metrics(
                    {f"{report.job.label}/{'functions' if report.job.own_read.probe.function else 'table'}": table},
                    step=report.step,
                )
            if "charts" in report.job.spec.to and len({*report.groups} - {TOTAL}) > 1 and not report.is_empty:
                self._latest[report.job.label] = report
            if report.firing is not None:
                self._on_firing(report, report.firing)

    def chart_by_depth(self) -> None:
        """One chart per monitor of its last values, with the layers in model order."""
        import wandb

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
                self._logger.log_metrics({f"by_depth/{label}": chart}, step=report.step)

    def link_incident(self, folder: Path, text: str) -> None:
        self._logger.experiment.summary[f"incidents/{folder.name}"] = f"{text} {folder}"

    def _on_firing(self, report: Report, firing: Firing) -> None:
        run, label = self._logger.experiment, report.job.label
        # The charted count only moves on logged steps.
        run.summary[compat.wandb_key(self._logger, f"{label}/fired/total")] = firing.firings
        if "alert" in report.job.spec.actions and (text := self._alerts.admit(label, describe(report, firing))):
            run.alert(title=f"monitorkit: {label}"[:64], text=text[:4096], level="WARN")
