"""All that a report shows of one run, streamed from its record."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monitorkit.report.explain import verdicts_along
from monitorkit.report.load import Layout, Line, Values, find_record, lineage
from monitorkit.report.progress import tracked_entries
from monitorkit.report.series import Block, Series, join

Key = tuple[str, str]  # monitor, stat


@dataclass
class Firings:
    """Those of one rule."""

    first: Line
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    skipped: int = 0


@dataclass(frozen=True)
class Run:
    name: str
    launch: str
    series: dict[Key, Series]
    firings: dict[str, Firings]
    resumes: list[int]
    verdicts: list[dict[str, Any]]


def read_run(dir: Path) -> Run:
    record = find_record(dir.absolute())
    chain = lineage(record)
    blocks: dict[Layout, list[Block]] = {}
    firings: dict[str, Firings] = {}
    for entry in tracked_entries(chain):
        if isinstance(entry, Values):
            if entry.layout not in blocks:
                blocks[entry.layout] = [Block(entry.layout.groups) for _ in entry.layout.stats]
            for block, column in zip(blocks[entry.layout], entry.columns, strict=True):
                block.add(entry.step, column)
        else:
            rule = firings.setdefault(entry.line["monitor"], Firings(entry.line))
            rule.steps.append(entry.step)
            rule.skipped += bool(entry.line.get("skipped"))
    resumes = [int(end) for _, end in chain[:-1]]
    return Run(str(dir), record.parent.name, _series(blocks), firings, resumes, verdicts_along(chain))


def _series(blocks: dict[Layout, list[Block]]) -> dict[Key, Series]:
    """Empties `blocks` as it goes, so that only one series is ever held twice."""
    parts: dict[Key, list[Block]] = defaultdict(list)
    for layout in list(blocks):
        for stat, block in zip(layout.stats, blocks.pop(layout), strict=True):
            if layout.groups:
                parts[layout.monitor, stat].append(block)
    return {key: join(parts.pop(key)) for key in list(parts)}
