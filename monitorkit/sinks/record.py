"""The local record: one append-only file of JSON lines per launch."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from monitorkit import formats
from monitorkit.config.spec import MonitorSpec
from monitorkit.messages import log
from monitorkit.sinks.base import Histogram, Report, Sink

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_Layout = tuple[str, tuple[str, ...], tuple[str, ...]]


def new_launch(root: Path) -> Path:
    """A folder name that sorts after those of all earlier launches."""
    return root / f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}"


class RecordSink(Sink):
    """The record's writer. Names are written once, in `layout` lines, so a `values` line holds little but numbers."""

    name = "The local record"

    def __init__(self, folder: Path, specs: Sequence[MonitorSpec]) -> None:
        self.folder = folder
        self._file = str(folder / formats.FILE_NAME)
        monitors = {spec.name: spec.resolved() for spec in specs}
        header = {"format": formats.FORMAT, "version": formats.VERSION, "monitors": monitors}
        self._preamble: list[dict[str, Any]] = [header]  # the lines that a reader cannot do without
        self._written = 0  # how many of them
        self._layouts: dict[_Layout, int] = {}
        self._torn = self._is_cut_short = False

    def open(self, monitors: Sequence[MonitorSpec]) -> None:
        self._is_cut_short = False
        self.write([])

    def write(self, reports: Sequence[Report]) -> None:
        lines: list[dict[str, Any]] = []
        for report in reports:
            if report.firing is not None and (rule := report.job.spec.rule):
                head = {"type": "firing", "step": report.step, "monitor": report.job.label, "stat": rule.stat}
                lines.append(head | asdict(report.firing) | {"then": rule.then})
            if report.is_empty or not report.columns:
                continue
            monitor, stats, groups = layout = report.job.label, tuple(report.columns), report.groups
            if (index := self._layouts.get(layout)) is None:
                index = self._layouts[layout] = len(self._layouts)
                self._preamble.append(
                    {"type": "layout", "id": index, "monitor": monitor, "stats": stats, "groups": groups}
                )
            values = [[x._asdict() if isinstance(x, Histogram) else x for x in c] for c in report.columns.values()]
            lines.append({"type": "values", "layout": index, "step": report.step, "values": values})
            if self._is_cut_short and report.job.spec.over != "step":
                lines[-1]["cut_short"] = True
        if lines or self._written < len(self._preamble):
            self._append(lines)

    def note_interruption(self) -> None:
        self._is_cut_short = True

    def note_unchecked(self, monitor: str, reason: str) -> None:
        if (line := {"type": "unchecked", "monitor": monitor, "reason": reason}) not in self._preamble:
            self._preamble.append(line)
            self._append([])

    def note_end(self, state: str) -> None:
        self._append([{"type": "end", "state": state}])

    def note_wandb_keys(self, prefix: str, axis: str) -> None:
        """For `monitorkit workspace`. It is written with the next line."""
        if (line := {"type": "wandb", "prefix": prefix, "axis": axis}) not in self._preamble:
            self._preamble.append(line)

    def note_resume(self, launch: Path, step: int) -> None:
        self._preamble.append({"type": "resume", "from": str(launch), "step": step})
        self._append([])

    def _append(self, lines: list[dict[str, Any]]) -> None:
        """After a failed write, as on a full disk, the next one ends the torn line and repeats what was owed."""
        if not os.path.exists(self._file):
            if self._written:
                log.warning(
                    "The record in %s has been deleted. It starts again, without the earlier steps.", self.folder
                )
            self.folder.mkdir(parents=True, exist_ok=True)
            self._written = 0
        text = "\n" * self._torn + "".join(_encode(line) + "\n" for line in self._preamble[self._written :] + lines)
        self._torn = True
        with open(self._file, "ab") as file:
            file.write(text.encode())
        self._torn, self._written = False, len(self._preamble)
