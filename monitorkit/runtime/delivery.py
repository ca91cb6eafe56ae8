"""Hands reports to every sink, so that no sink's failure reaches another sink or the training loop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import cast

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from monitorkit.compat import is_a
from monitorkit.config.spec import Config, MonitorSpec
from monitorkit.incidents.writer import Incidents
from monitorkit.messages import Messages
from monitorkit.rules.alarms import Alarms
from monitorkit.runtime.launch import Launch
from monitorkit.sinks.base import Report, Sink
from monitorkit.sinks.loggers import CallbackMetricsSink, LoggerSink
from monitorkit.sinks.tables import ConsoleTables
from monitorkit.sinks.tensors import TensorFiles
from monitorkit.sinks.wandb import WandbSink
from monitorkit.sources.base import Reader
from monitorkit.sources.readers import Readers
from monitorkit.stats.catalog import DistributionStat


class Delivery:
    def __init__(self, config: Config, trainer: Trainer, launch: Launch, messages: Messages) -> None:
        self._messages = messages
        self._record = launch.record
        self.last_seen: dict[str, str] = {}  # for `on_change`
        self.incidents = Incidents(config, trainer, launch.folder, messages, self._link)
        self._alarms = Alarms(trainer)
        self._metrics = CallbackMetricsSink(trainer)
        self._sinks: list[Sink] = [self._metrics, launch.channels]
        if trainer.is_global_zero:
            loggers = (
                WandbSink(cast(WandbLogger, x)) if is_a(x, "WandbLogger") else LoggerSink(x) for x in trainer.loggers
            )
            self._sinks += [launch.record, TensorFiles(launch.folder), ConsoleTables(), *loggers]

    def open(self, specs: Sequence[MonitorSpec]) -> None:
        self._in_wandb(lambda sink: sink.record_config(specs))
        for sink in self._sinks:
            with self._messages.guarding(sink.name):
                sink.write([])

    def deliver(self, readers: Readers, reports: list[Report]) -> None:
        reports = [self._if_changed(report) if report.job.spec.on_change else report for report in reports]
        for report in reports:
            # A table shows its own blanks, and a function may be there only to assert.
            if (
                report.is_empty
                and not report.is_table
                and (report.columns or report.job.spec.kind == "features")
                and not report.firing
            ):
                self._explain(report, readers[report.job.spec.source])
        for sink in self._sinks:
            with self._messages.guarding(sink.name):
                sink.write(reports)
        self.incidents.on_reports(reports)
        self._alarms.sound(reports)

    def _in_wandb(self, action: Callable[[WandbSink], None]) -> None:
        for sink in self._sinks:
            if isinstance(sink, WandbSink):
                with self._messages.guarding(sink.name):
                    action(sink)

    def _link(self, incident: Path, text: str) -> None:
        self._in_wandb(lambda sink: sink.link_incident(incident, text))

    def _if_changed(self, report: Report) -> Report:
        key = f"{report.job.label} at {report.job.hook.name}: {', '.join(report.columns)}"
        digest = sha256(repr(report.columns).encode()).hexdigest()
        is_new, self.last_seen[key] = self.last_seen.get(key) != digest, digest
        return report if is_new else replace(report, columns={})

    def note_resume(self, launch: Path, step: int) -> None:
        if self._record in self._sinks:
            with self._messages.guarding(self._record.name):
                self._record.note_resume(launch, step)

    def close(self) -> None:
        self._in_wandb(WandbSink.chart_by_depth)
        self._alarms.close()
        self._metrics.close()

    def _explain(self, report: Report, reader: Reader) -> None:
        job = report.job
        reason = reader.why_empty(job.hook.name)
        if self._messages.has_failed(job.spec.name) or job.spec.source == "attention":  # these have been explained
            return
        if job.spec.select[1:]:
            return  # a list may name arguments that few modules have; layers that have none of them are named apart
        if all(stat.history in ("avg", "ratio", "zscore") for stat in job.spec.stats):
            self._messages.once(f"Monitor {job.label} has no value until its history has filled.", level=logging.INFO)
            return
        if any(len(stat.terms) > 1 or str(stat) in ("std", "kurtosis") for stat in job.spec.stats):
            reason += "; or the stat divides by zero"
        if any(isinstance(stat.stat, DistributionStat) for stat in job.spec.stats):
            reason += "; or no element is finite"
        if any(term.stat.name == "eps" for stat in job.spec.stats for term in stat.terms):
            reason = f"the optimizer has no `eps`; or {reason}"
        if job.exchanged:
            reason += "; or it failed on another rank, whose log is in the run's folder"
        # A window's first hooks see the previous step's gradients, and step 0 has no previous step.
        level = logging.DEBUG if job.hook.opens_window and report.step == 0 else logging.WARNING
        text = f"Monitor {job.label} has no value at step {report.step} ({job.hook.name}): {reason}."
        self._messages.once(text, topic=(job, level), level=level)
