"""Weights & Biases."""

from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np
from lightning.pytorch.loggers import WandbLogger

from monitorkit import compat
from monitorkit.config.spec import MonitorSpec
from monitorkit.messages import log
from monitorkit.rules.alarms import RateLimit, describe
from monitorkit.sinks.base import Firing, Report, chart_rows
from monitorkit.sinks.tables import table_of, text_of

_ALERT_GAP_SECS = 600


class WandbSink:
    name = "WandbLogger"

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger
        self._defined: set[str] = set()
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
            if report.firing is not None:
                self._on_firing(report, report.firing)

    def _on_firing(self, report: Report, firing: Firing) -> None:
        run, label = self._logger.experiment, report.job.label
        # The charted count only moves on logged steps.
        run.summary[compat.wandb_key(self._logger, f"{label}/fired/total")] = firing.firings
        if "alert" in report.job.spec.actions and (text := self._alerts.admit(label, describe(report, firing))):
            run.alert(title=f"monitorkit: {label}"[:64], text=text[:4096], level="WARN")
