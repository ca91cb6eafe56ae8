"""All that a report shows of one run, streamed from its record into arrays."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monitorkit.report.assessment import Assessment
from monitorkit.report.explain import verdicts_along
from monitorkit.report.findings import Ledger
from monitorkit.report.load import Firing, Layout, Line, Values, find_record, lineage, tracked_entries

Key = tuple[str, str]  # monitor, stat


@dataclass(frozen=True)
class Series:
    """
    Attributes:
        groups: In model order.
        steps: Ascending, one for each row of `values`.
        values: A column per group, with NaN also where there is no number.
        present: Where there is a number, finite or not.
        latest: Each group's last value as it was recorded, which may be text, a boolean or a histogram.
    """

    groups: list[str]
    steps: np.ndarray
    values: np.ndarray
    present: np.ndarray
    latest: dict[str, Any]

    @property
    def nonfinite(self) -> np.ndarray:
        return self.present & ~np.isfinite(self.values)

    @property
    def is_curve(self) -> bool:
        """Whether it holds numbers from more than one step."""
        return bool(self.present.any() and self.steps[0] < self.steps[-1])

    def of(self, group: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a group has a number, and those numbers."""
        column = self.groups.index(group)
        rows = self.present[:, column]
        return self.steps[rows], self.values[rows, column]


class Block:
    """The growing part of a series that shares one layout, at 8 bytes a value."""

    def __init__(self, groups: list[str]) -> None:
        self.groups = groups
        self.steps = array("q")
        self.values = array("d")
        self.gaps = array("q")  # the positions in `values` that hold no number
        self.latest: list[Any] = [None] * len(groups)

    def add(self, step: int, column: list[Any]) -> None:
        self.steps.append(step)
        try:
            self.values.fromlist(column)  # appends all or nothing
            self.latest = column
        except TypeError:
            self._add_mixed(column)

    def _add_mixed(self, column: list[Any]) -> None:
        for index, value in enumerate(column):
            if value is not None:
                self.latest[index] = value
            if isinstance(value, int | float):
                self.values.append(value)
            else:
                self.gaps.append(len(self.values))
                self.values.append(math.nan)


def join(blocks: Sequence[Block]) -> Series:
    """A monitor has several layouts if its run was resumed or its model changed."""
    groups = _merged_order([block.groups for block in blocks])
    position = {group: index for index, group in enumerate(groups)}
    steps = np.concatenate([block.steps for block in blocks])
    order = np.argsort(steps, kind="stable")
    rows = np.split(np.argsort(order), np.cumsum([len(block.steps) for block in blocks[:-1]], dtype=int))

    values = np.full((len(steps), len(groups)), np.nan)
    present = np.zeros(values.shape, dtype=bool)
    for block, own_rows in zip(blocks, rows, strict=True):
        shape = len(block.steps), len(block.groups)
        cells = np.ix_(own_rows, np.array([position[group] for group in block.groups]))
        numbers = np.ones(len(block.values), dtype=bool)
        numbers[np.asarray(block.gaps)] = False
        values[cells], present[cells] = np.asarray(block.values).reshape(shape), numbers.reshape(shape)

    latest = {
        group: value
        for block in sorted(blocks, key=lambda block: block.steps[-1])
        for group, value in zip(block.groups, block.latest, strict=True)
        if value is not None
    }
    return Series(groups, steps[order], values, present, {group: latest[group] for group in groups if group in latest})


def _merged_order(orders: list[list[str]]) -> list[str]:
    """The longest order, with each group that it lacks placed after the one that precedes it elsewhere."""
    merged, *others = sorted(map(list, orders), key=len, reverse=True)
    known = set(merged)
    for order in others:
        for index, group in enumerate(order):
            if group not in known:
                merged.insert(merged.index(order[index - 1]) + 1 if index else 0, group)
                known.add(group)
    return merged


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
    assessment: Assessment


def read_run(dir: Path) -> Run:
    record = find_record(dir.absolute())
    chain = lineage(record)
    blocks: dict[Layout, list[Block]] = {}
    firings: dict[str, Firings] = {}
    ledger = Ledger()
    for entry in tracked_entries(chain):
        ledger.add(entry)
        if isinstance(entry, Values):
            if entry.layout not in blocks:
                blocks[entry.layout] = [Block(entry.layout.groups) for _ in entry.layout.stats]
            for block, column in zip(blocks[entry.layout], entry.columns, strict=True):
                block.add(entry.step, column)
        elif isinstance(entry, Firing):
            rule = firings.setdefault(entry.line["monitor"], Firings(entry.line))
            rule.steps.append(entry.step)
            rule.skipped += bool(entry.line.get("skipped"))
    resumes = [int(end) for _, end in chain[:-1]]
    verdicts = verdicts_along(chain)
    return Run(str(dir), record.parent.name, _series(blocks), firings, resumes, verdicts, ledger.assess(verdicts))


def _series(blocks: dict[Layout, list[Block]]) -> dict[Key, Series]:
    """Empties `blocks` as it goes, so that only one series is ever held twice."""
    parts: dict[Key, list[Block]] = defaultdict(list)
    for layout in list(blocks):
        for stat, block in zip(layout.stats, blocks.pop(layout), strict=True):
            if layout.groups:
                parts[layout.monitor, stat].append(block)
    return {key: join(parts.pop(key)) for key in list(parts)}
