"""A progress bar over the bytes of a lineage."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from monitorkit.report.load import Firing, Values, entries


def tracked_entries(chain: list[tuple[Path, float]]) -> Iterator[Values | Firing]:
    """`entries`, with a bar on stderr if that is a terminal."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("Reading", total=sum(record.stat().st_size for record, _ in chain))
        yield from entries(chain, partial(bar.advance, task))
