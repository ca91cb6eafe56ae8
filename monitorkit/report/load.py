"""Reading local records."""

import json
import math
import os
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from monitorkit.record_format import FILE_NAME, FORMAT, VERSION

# A `resume` line precedes all training steps, so only one-off reports can come before it.
_HEAD = 1000


def load(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A launch's values, as dicts of `step`, `monitor`, `stat`, `group` and `value`.

    A resumed launch comes with the steps that led up to it, and without those that it went back on.

    Args:
        dir: A launch's folder, the orchestrator's `dir`, or the folder that holds `monitorkit/`. Where that has
            several launches, the latest is read.
    """
    loaded: list[dict[str, Any]] = []
    for record, end in lineage(find_record(Path(dir).absolute())):
        own = [row for row in rows(record) if row["step"] < end]
        if loaded:
            # A resumed launch may report the step before its first once more, as when it repeats a validation.
            last = max(row["step"] for row in loaded)
            repeated = {_identity(row) for row in own if row["step"] <= last}
            loaded = [row for row in loaded if _identity(row) not in repeated]
        loaded += own
    return loaded


def _identity(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["step"], row["monitor"], row["stat"], row["group"]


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


def lineage(record: Path) -> list[tuple[Path, float]]:
    """A record and those that it resumed from, oldest first, each with the step at which the next one took over."""
    chain = [(record, math.inf)]
    while resume := next(
        (line for line in islice(read_lines(chain[0][0]), _HEAD) if line.get("type") == "resume"), None
    ):
        origin = Path(resume["from"])
        # The folder of all launches may have been moved since.
        candidates = (folder / FILE_NAME for folder in (chain[0][0].parent.with_name(origin.name), origin))
        parent = next((path for path in candidates if path.is_file()), None)
        if parent is None or any(parent == path for path, _ in chain):
            warnings.warn(
                f"The steps before {resume['step']} are missing: there is no record in {origin}.", stacklevel=3
            )
            break
        chain.insert(0, (parent, min(resume["step"], chain[0][1])))
    return chain


def rows(record: Path) -> Iterator[dict[str, Any]]:
    """The values of one launch."""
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
