"""Where the `monitorkit` logger's messages go during a run: the console, and a file for each rank."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any

from rich.text import Text

from monitorkit.messages import is_shown, log
from monitorkit.sinks.console import show


@contextmanager
def logging_to(folder: Path, rank: int) -> Iterator[None]:
    """The root logger's handlers get the messages as ever, but for those that print, which would repeat them."""
    with ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        log.setLevel(log.level or logging.INFO)
        file = _LogFile(folder / f"rank{rank}.log", encoding="utf-8", errors="backslashreplace", delay=True)
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        console = logging.StreamHandler(_AboveProgressBar())
        console.terminator = ""
        console.addFilter(lambda record: rank == 0 and is_shown(record))
        for handler in (file, console):
            log.addHandler(handler)
            undo.callback(handler.close)
            undo.callback(log.removeHandler, handler)

        def is_anothers(record: logging.LogRecord) -> bool:
            return record.name != log.name

        for printing in filter(_prints, logging.root.handlers):
            printing.addFilter(is_anothers)
            undo.callback(printing.removeFilter, is_anothers)
        yield


class _AboveProgressBar:
    def write(self, text: str) -> None:
        show(Text.assemble(("monitorkit: ", "bold cyan"), text))


class _LogFile(WatchedFileHandler):
    """A full disk may be the very thing that is being reported."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def _prints(handler: Any) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return hasattr(handler, "console") or any(getattr(handler, "stream", handler) is stream for stream in consoles)
