"""Showing the `monitorkit` logger's messages while a run is on: on rank 0's console, and in a file per rank."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from rich import get_console
from rich.console import RenderableType
from rich.text import Text
from tqdm import tqdm

from monitorkit.messages import log


def show(renderable: RenderableType) -> None:
    """Prints above either of Lightning's progress bars: the rich one shares this console."""
    with tqdm.external_write_mode():
        get_console().print(renderable, soft_wrap=isinstance(renderable, Text))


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
        try:
            if self._shows:
                style = "yellow" if record.levelno >= logging.WARNING else "cyan"
                show(Text.assemble(("monitorkit: ", f"bold {style}"), record.getMessage()))
        except OSError:
            self.handleError(record)
        with suppress(OSError):  # a full disk may be the very thing that is being reported
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8") as file:
                file.write(self.format(record) + "\n")
        for handler in logging.getLogger().handlers if self._before[1] else ():
            if record.levelno >= handler.level and not _prints(handler):
                handler.handle(record)


def _prints(handler: logging.Handler) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return hasattr(handler, "console") or any(getattr(handler, "stream", handler) is stream for stream in consoles)
