"""All that a report shows of one run, streamed from its record into arrays."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from monitorkit.findings.assessment import Assessment
from monitorkit.findings.overview import LOAD, is_load, is_shown
from monitorkit.findings.words import Fields, monitor_name
from monitorkit.report.explain import verdicts_along
from monitorkit.report.findings import LedgerReader
from monitorkit.report.load import EventLine, Layout, Line, Values, find_record, lineage, tracked_entries
from monitorkit.report.series import Block, Loads, Series, join

Key = tuple[str, str]  # a monitor's label, and a stat


@dataclass
class Mark:
    """The firings of one step, as the charts mark it.

    Attributes:
        is_routine: They are all mere notes, as a clip is.
    """

    monitors: list[str] = field(default_factory=list)
    is_skipped: bool = False
    is_routine: bool = True


@dataclass(frozen=True)
class Run:
    """One launch, with the steps that led up to it.

    Attributes:
        monitors: The resolved fields of each, by name.
        loads: By the monitor's label and the router.
        events: By step.
    """

    name: str
    record: Path
    monitors: dict[str, Fields]
    series: dict[Key, Series]
    loads: dict[Key, Loads]
    events: dict[int, Mark]
    resumes: list[int]
    verdicts: list[Line]
    assessment: Assessment

    def fields(self, label: str) -> Fields:
        return self.monitors.get(monitor_name(label, self.monitors), {})

    @cached_property
    def span(self) -> tuple[int, int] | None:
        """The first and the last step of which anything is known."""
        steps = [int(step) for series in self.series.values() for step in series.steps[[0, -1]]]
        steps += [step for loads in self.loads.values() for step in (loads.steps[0], loads.last_step)]
        steps += [*self.events, *(verdict["step"] for verdict in self.verdicts)]
        return (min(steps), max(steps)) if steps else None

    def eventful_steps(self, most: int) -> np.ndarray:
        """The steps that a chart must not thin away. Of too many, findings begin first and routine ones come last."""
        ranks = (
            {finding.step for finding in self.assessment.findings} | {verdict["step"] for verdict in self.verdicts},
            {step for step, event in self.events.items() if not event.is_routine},
            set(self.events),
        )
        kept: set[int] = set()
        for rank in ranks:
            steps = sorted(rank - kept)
            count = min(len(steps), most - len(kept))
            kept.update(steps[index * len(steps) // count] for index in range(count))
        return np.array(sorted(kept), dtype=int)


def read_run(dir: Path, name: str) -> Run:
    record = find_record(dir.absolute())
    chain = lineage(record)
    blocks: dict[Layout, dict[str, Block]] = {}
    routers: dict[Layout, int] = {}  # the column that holds the experts' load
    loads: dict[Key, Loads] = defaultdict(Loads)
    events: dict[int, Mark] = defaultdict(Mark)
    reader = LedgerReader()
    ledger = reader.ledger
    for entry in tracked_entries(chain):
        reader.add(entry)
        if isinstance(entry, EventLine) and entry.line["type"] == "firing":
            _add_firing(events[entry.step], entry.line)
        elif isinstance(entry, Values):
            layout = entry.layout
            if layout not in blocks:
                monitor = ledger.fields_of(layout.monitor)
                stats = [stat for stat in layout.stats if is_shown(stat, monitor)]
                if LOAD in stats and is_load(LOAD, monitor):
                    stats.remove(LOAD)
                    routers[layout] = layout.stats.index(LOAD)
                blocks[layout] = {stat: Block(layout.groups) for stat in stats}
            for stat, column in zip(layout.stats, entry.columns, strict=True):
                if block := blocks[layout].get(stat):
                    block.add(entry.step, column)
            if layout in routers:
                for router, cell in zip(layout.groups, entry.columns[routers[layout]], strict=True):
                    if isinstance(cell, dict) and cell.get("counts"):
                        loads[layout.monitor, router].add(entry.step, cell["counts"])
    resumes = [int(end) for _, end in chain[:-1]]
    verdicts = verdicts_along(chain)
    series, assessment = _series(blocks), reader.assess(chain, verdicts)
    return Run(name, record, ledger.monitors, series, dict(loads), dict(events), resumes, verdicts, assessment)


def _add_firing(event: Mark, line: Line) -> None:
    event.monitors.append(line["monitor"])
    event.is_skipped |= bool(line.get("skipped"))
    event.is_routine &= line.get("severity") == "note"


def _series(blocks: dict[Layout, dict[str, Block]]) -> dict[Key, Series]:
    """Empties `blocks` as it goes, so that only one series is ever held twice."""
    parts: dict[Key, list[Block]] = defaultdict(list)
    for layout in list(blocks):
        for stat, block in blocks.pop(layout).items():
            if layout.groups:
                parts[layout.monitor, stat].append(block)
    return {key: join(parts.pop(key)) for key in list(parts)}
