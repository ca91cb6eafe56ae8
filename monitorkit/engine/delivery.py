"""Handing reports to every sink, so that no sink's failure reaches another sink or the training loop."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from monitorkit.config.spec import Config
from monitorkit.engine.incidents import Incidents
from monitorkit.loop import Loop
from monitorkit.messages import Messages
from monitorkit.rules.alarms import Alarms
from monitorkit.sinks.base import Histogram, Report, Sink
from monitorkit.sources.base import Sources
from monitorkit.stats.catalog import DistributionStat

_NOTES = ("note_interruption", "note_unchecked", "note_end", "conclude")


class Delivery:
    """The sinks of one session, and what its firings set off."""

    def __init__(self, config: Config, loop: Loop, sinks: Sequence[Sink], folder: Path, messages: Messages) -> None:
        self._messages = messages
        self._takers = {
            method: [sink for sink in sinks if getattr(type(sink), method) is not getattr(Sink, method)]
            for method in ("open", "log", "write", "link_incident", "close", *_NOTES)
        }
        self._keys: dict[tuple[object, str], list[str]] = {}  # by job and stat
        self._alarms = Alarms(loop)
        self.last_seen: dict[str, str] = {}  # for `on_change`
        self.incidents = Incidents(config, loop, folder, messages, lambda *args: self.tell("link_incident", *args))

    def tell(self, method: str, *args: Any) -> None:
        for sink in self._takers[method]:
            try:
                getattr(sink, method)(*args)
            except Exception as error:
                self._messages.failed(sink.name, error)

    def deliver(self, reports: list[Report], sources: Sources, last_step: int) -> None:
        # A step at which a rule fires is logged by every monitor that has looked at it.
        eventful = {report.step for report in reports if report.firing}
        reports = [x.unlogged() if x.unlogged else x for x in reports if not x.unlogged or x.step in eventful]
        reports = [self._if_changed(report) if report.job.spec.on_change else report for report in reports]
        rows: dict[int, dict[str, float | Histogram]] = {}
        for report in reports:
            if "charts" in report.job.spec.to:
                self._add_to_row(rows.setdefault(report.step, {}), report)
            if report.is_empty:
                self._explain(report, sources)
        self.tell("write", reports)
        for step, row in rows.items():
            if row:
                self.tell("log", step, row)
        fired = [report for report in reports if report.firing]
        if self.incidents.is_on:
            self.incidents.on_reports(fired, last_step)
        if fired:
            self._alarms.handle(fired)

    def _add_to_row(self, row: dict[str, float | Histogram], report: Report) -> None:
        for stat, column in report.columns.items():
            if (keys := self._keys.get((report.job, stat))) is None:
                keys = self._keys[report.job, stat] = [f"{report.job.label}/{stat}/{group}" for group in report.groups]
            for key, cell in zip(keys, column, strict=True):
                if cell is not None and not isinstance(cell, str):
                    row[key] = cell if isinstance(cell, Histogram) else float(cell)

    def _if_changed(self, report: Report) -> Report:
        # Checkpoints store these keys and digests.
        key = f"{report.job.label} at {report.job.hook.name}: {', '.join(report.columns)}"
        digest = sha256(repr(report.columns).encode()).hexdigest()
        is_new, self.last_seen[key] = self.last_seen.get(key) != digest, digest
        return report if is_new else replace(report, columns={}, is_empty=not report.tensors)

    def close(self) -> None:
        self.tell("close")
        self._alarms.close()

    def _explain(self, report: Report, sources: Sources) -> None:
        """Says, once, why a report has no value."""
        job, spec = report.job, report.job.spec
        # A table shows its own blanks, and a function may be there only to assert.
        if report.is_table or report.firing or not (report.columns or spec.kind == "features"):
            return
        if spec.source_info.is_weight_gradient and sources.loop.skips_backward():
            text = f"Monitor {job.label} has no value from step {report.step}, since the loop runs no backward."
            self._messages.once(text, topic=(job, logging.WARNING), level=logging.INFO)
            return
        reason = sources[spec.source].why_no_value(job)
        if reason and spec.rule and spec.source_info.is_check:
            self.tell("note_unchecked", spec.name, reason)
            return
        if (
            reason is None
            or (spec.optional and spec.source_info.layers == "whole")
            or self._messages.has_failed(spec.name)
        ):
            return
        if spec.rule and spec.source_info.reducer:
            self.tell("note_unchecked", spec.name, reason)
            return
        if spec.select[1:]:
            return  # a list may name arguments that few modules have; layers that have none of them are named apart
        if all(stat.history in ("avg", "ratio", "zscore") for stat in spec.stats):
            self._messages.once(f"Monitor {job.label} has no value until its history has filled.", level=logging.INFO)
            return
        if any(len(stat.terms) > 1 or str(stat) in ("std", "kurtosis") for stat in spec.stats):
            reason += "; or the stat divides by zero"
        if any(isinstance(stat.stat, DistributionStat) for stat in spec.stats):
            reason += "; or no element is finite"
        if any(term.stat.name == "eps" for stat in spec.stats for term in stat.terms):
            reason = f"the optimizer has no `eps`; or {reason}"
        if job.exchanged:
            reason += "; or it failed on another rank, whose log is in the run's folder"
        # A window's first hooks see the previous step's gradients, and step 0 has no previous step.
        level = logging.DEBUG if job.hook.opens_window and report.step == 0 else logging.WARNING
        text = f"Monitor {job.label} has no value at step {report.step} ({job.hook.name}): {reason}."
        self._messages.once(text, topic=(job, level), level=level)
