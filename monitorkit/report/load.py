"""Reading local records."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monitorkit.record_format import FILE_NAME, FORMAT, VERSION


def load(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A launch's values, as dicts of `step`, `monitor`, `stat`, `group` and `value`.

    Args:
        dir: A launch's folder, the orchestrator's `dir`, or the folder that holds `monitorkit/`. Where that has
            several launches, the latest is read.
    """
    return list(_rows(find_record(Path(dir))))


def find_record(path: Path) -> Path:
    if path.is_file():
        return path
    for pattern in (FILE_NAME, f"*/{FILE_NAME}", f"monitorkit/*/{FILE_NAME}"):
        if records := sorted(path.glob(pattern)):
            return records[-1]
    raise FileNotFoundError(f"There is no monitorkit record ({FILE_NAME}) in {path} or in its launch folders.")


def read_lines(record: Path) -> Iterator[dict[str, Any]]:
    """The header, then every whole line. A kill or a full disk can tear a line, and only that line is lost."""
    checked = False
    with record.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if not checked:
                _check_header(line, record)
                checked = True
            yield line


def _check_header(header: object, record: Path) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{record} is not a monitorkit record.")
    if header["version"] > VERSION:
        raise ValueError(
            f"{record} has format version {header['version']}, and this monitorkit reads up to {VERSION}. Upgrade it."
        )


def _rows(record: Path) -> Iterator[dict[str, Any]]:
    layouts = {}
    for line in read_lines(record):
        if line.get("type") == "layout":
            layouts[line["id"]] = line
        elif line.get("type") == "values" and (layout := layouts.get(line["layout"])):
            head = {"step": line["step"], "monitor": layout["monitor"]}
            for stat, column in zip(layout["stats"], line["values"], strict=True):
                for group, value in zip(layout["groups"], column, strict=True):
                    if value is not None:
                        yield head | {"stat": stat, "group": group, "value": value}
