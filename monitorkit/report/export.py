"""The values of one or more runs as CSV."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from monitorkit.report.load import Chain, Entry, Values, entries, find_record, lineage, tracked_entries
from monitorkit.report.sweep import find_runs


def export(dirs: Sequence[Path], output: Path | None) -> None:
    """Writes the rows of `load` to `output`, or else to stdout. Several runs, or a sweep, get a column `run`."""
    runs = find_runs(dirs)
    chains = {run.name: lineage(find_record(run.dir.absolute())) for run in runs}
    is_named = len(dirs) > 1 or [run.dir for run in runs] != list(dirs)
    if output is None:
        _write(chains, entries, is_named, sys.stdout)
        return
    if output.exists() and any(output.samefile(record) for chain in chains.values() for record, _ in chain):
        raise ValueError(f"{output} is the record itself. Choose another file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8", errors="replace", newline="") as file:
        _write(chains, tracked_entries, is_named, file)


def _write(chains: dict[str, Chain], read: Callable[[Chain], Iterable[Entry]], is_named: bool, file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow(["run"] * is_named + ["step", "monitor", "stat", "group", "value"])
    for name, chain in chains.items():
        for line in read(chain):
            if isinstance(line, Values):
                head = [_text(name)] * is_named + [line.step, _text(line.layout.monitor)]
                writer.writerows((*head, _text(stat), _text(group), _cell(x)) for stat, group, x in line.cells())


def _cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    return _text(value) if isinstance(value, str) else json.dumps(value)


@lru_cache(maxsize=2**16)
def _text(text: str) -> str:
    """A spreadsheet evaluates a cell that starts like a formula, quoted or not, unless an apostrophe leads it."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
