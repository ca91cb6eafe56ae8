"""The console: the `monitorkit` logger's messages, which also go to a file per rank, and tables."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich import get_console
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm

from monitorkit.errors import plural
from monitorkit.messages import abandon, log
from monitorkit.sinks.base import Cell, Histogram, Report, Sink

MOST_ROWS = 60

_BARS = " ▁▂▃▄▅▆▇█"
_ASCII_BARS = str.maketrans(_BARS, " .:-=+*#@")

Row = list[str | float | None]


def show(renderable: RenderableType) -> None:
    """Prints above either of Lightning's progress bars: the rich one shares this console. It never raises."""
    console = get_console()
    # Left to write by itself, rich ends the process on a closed pipe.
    with suppress(OSError, ValueError), tqdm.external_write_mode():
        with console.capture() as capture:
            console.print(renderable, soft_wrap=isinstance(renderable, Text))
        text = capture.get().translate(_ASCII_BARS) if console.options.ascii_only else capture.get()
        try:
            console.file.write(text.encode(console.encoding, "backslashreplace").decode(console.encoding))
            console.file.flush()
        except BrokenPipeError:
            abandon(console.file)


class ConsoleLog(logging.Handler):
    """A handler that takes over the console from the root logger's, and passes records on to its other ones."""

    def __init__(self, rank: int, folder: Path) -> None:
        super().__init__()
        self._shows = rank == 0
        self._file = folder / f"rank{rank}.log"
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def install(self) -> None:
        self._before = log.level, log.propagate
        log.setLevel(log.level or logging.INFO)
        log.propagate = False
        log.addHandler(self)

    def remove(self) -> None:
        log.removeHandler(self)
        log.setLevel(self._before[0])
        log.propagate = self._before[1]

    def emit(self, record: logging.LogRecord) -> None:
        if self._shows:
            style = "yellow" if record.levelno >= logging.WARNING else "cyan"
            show(Text.assemble(("monitorkit: ", f"bold {style}"), record.getMessage()))
        with suppress(OSError):  # a full disk may be the very thing that is being reported
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.format(record) + "\n")
        for handler in logging.getLogger().handlers if self._before[1] else ():
            if record.levelno >= handler.level and not _prints(handler):
                handler.handle(record)


def _prints(handler: logging.Handler) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return hasattr(handler, "console") or any(getattr(handler, "stream", handler) is stream for stream in consoles)


def table_of(report: Report) -> tuple[list[str], list[Row]]:
    columns = [list(map(_plain, column)) for column in report.columns.values()]
    rows: list[Row] = [list(row) for row in zip(report.groups, *columns, strict=True)]
    return ["layer", *report.columns], [row for row in rows if any(cell is not None for cell in row[1:])]


def _plain(cell: Cell) -> str | float | None:
    if not isinstance(cell, Histogram):
        return cell
    counts = [sum(cell.counts[i : i + 4]) for i in range(0, len(cell.counts), 4)]
    bars = "".join(_BARS[-(-count * 8 // max(*counts, 1))] for count in counts)
    return f"{cell.low:.3g} {bars} {cell.high:.3g}"


def text_of(cell: str | float | None) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return f"{cell:,.0f}" if float(cell).is_integer() and abs(cell) < 1e15 else f"{cell:.4g}"


class ConsoleTables(Sink):
    """Tables on the console."""

    name = "Printing a table"

    def write(self, reports: Sequence[Report]) -> None:
        for report in reports:
            if report.is_table:
                header, rows = table_of(report)
                title = f"{report.job.label} at step {report.step} ({report.job.hook.name})"
                show(Text(title if rows else f"{title}: nothing to list", "bold"))
                if rows:
                    table = Table(*(Column(Text(name), overflow="fold") for name in header), box=None, pad_edge=False)
                    for row in _cut(rows):
                        table.add_row(*(Text(text_of(cell)) for cell in row))
                    show(table)
                if len(rows) > MOST_ROWS:
                    show(Text(f"and {plural(len(rows) - MOST_ROWS, 'more row')}; the local record has them all", "dim"))


def _cut(rows: list[Row]) -> list[Row]:
    """The first rows for each text in the last column, so that a rare finding is not crowded out by a common one."""
    seen: Counter[str | None] = Counter()
    turns = []
    for index, row in enumerate(rows):
        kind = row[-1] if isinstance(row[-1], str) else None
        seen[kind] += 1
        turns.append((seen[kind], index))
    return [rows[index] for index in sorted(index for _, index in sorted(turns)[:MOST_ROWS])]
