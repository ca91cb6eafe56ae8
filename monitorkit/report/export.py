"""A launch's values as CSV."""

import csv
import json
import sys
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from monitorkit.report.load import Entry, Values, entries, find_record, lineage, tracked_entries


def export(dir: Path, output: Path | None) -> None:
    """Writes the rows of `load` to `output`, or else to stdout."""
    chain = lineage(find_record(dir.absolute()))
    if output is None:
        _write(entries(chain), sys.stdout)
        return
    if output.exists() and any(output.samefile(record) for record, _ in chain):
        raise ValueError(f"{output} is the record itself. Choose another file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8", errors="replace", newline="") as file:
        _write(tracked_entries(chain), file)


def _write(lines: Iterable[Entry], file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow(("step", "monitor", "stat", "group", "value"))
    for line in lines:
        if isinstance(line, Values):
            head = line.step, _text(line.layout.monitor)
            writer.writerows((*head, _text(stat), _text(group), _cell(value)) for stat, group, value in line.cells())


def _cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    return _text(value) if isinstance(value, str) else json.dumps(value)


@lru_cache(maxsize=2**16)
def _text(text: str) -> str:
    """A spreadsheet evaluates a cell that starts like a formula, quoted or not, unless an apostrophe leads it."""
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
