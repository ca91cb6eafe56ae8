"""Printing on the console, above any progress bar, and the sink for tables."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from rich import get_console
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm

from monitorkit.errors import plural
from monitorkit.messages import NOT_SHOWN, SHOWN, abandon, log
from monitorkit.sinks.base import Cell, Histogram, Report, Sink
from monitorkit.stats import audit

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
                self._print(report)

    def _print(self, report: Report) -> None:
        header, rows = table_of(report)
        title = f"{report.job.label} at step {report.step} ({report.job.hook.name})"
        if header[-1] == "finding" and rows:  # an audit, in which most rows say that all is well
            frozen = sum(row[-1] in audit.FROZEN for row in rows)
            title += f": {frozen:,} of {plural(len(rows), 'tensor')} frozen"
            rows = [row for row in rows if row[-1] not in (*audit.FROZEN, *audit.SOUND)]
            if not rows:
                log.info("%s, and the others train.", title, extra=SHOWN if frozen else NOT_SHOWN)
                return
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
