"""How monitorkit speaks to the user, and what becomes of an observer's failure."""

import logging
import math
import os
import time
from collections.abc import Callable, Hashable
from typing import IO

from monitorkit.errors import FailedAssertion, MonitorError, in_brief, plural

log = logging.getLogger("monitorkit")

SHOWN, NOT_SHOWN = {"is_shown": True}, {"is_shown": False}  # for `extra`
_MOST_LAYERS_NAMED = 3


def is_shown(record: logging.LogRecord) -> bool:
    """The console gets warnings and what is marked for it. The rest is for the log file, unless the level is DEBUG."""
    return getattr(record, "is_shown", record.levelno >= logging.WARNING) or log.level == logging.DEBUG


def abandon(pipe: IO[str]) -> None:
    """The reader, such as `head`, has seen enough. Python would fail again when it flushes on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), pipe.fileno())


class Messages:
    """The warnings of one run, each said once."""

    def __init__(self, on_error: str) -> None:
        self._raises = on_error == "raise"
        self._failed_layers: dict[tuple[str, type], set[str]] = {}
        self._said: set[Hashable] = set()

    def is_news(self, *topics: Hashable) -> bool:
        """Whether any of these comes up for the first time."""
        is_new = not self._said.issuperset(topics)
        self._said.update(topics)
        return is_new

    def once(self, text: str, *, topic: Hashable = None, level: int = logging.WARNING) -> None:
        if self.is_news(text if topic is None else topic):
            log.log(level, "%s", text)

    def show(self, text: str, level: int) -> None:
        """On the console too, whatever its level."""
        log.log(level, "%s", text, extra=SHOWN)

    def failed(self, who: str, error: Exception, *, fatal: bool = False) -> None:
        """Reports an observer's failure: a warning the first time, or an error under `on_error: raise`."""
        if type(error) is FailedAssertion and not error.is_placed:
            raise error.placed(who) from error.__cause__
        if isinstance(error, MonitorError):
            raise error
        text = f"{who} failed: {in_brief(error)}"
        if fatal or self._raises:
            raise MonitorError(text) from error
        self.once(f"{text}. Training goes on.", topic=who)

    def has_failed(self, monitor: str) -> bool:
        return any(name == monitor for name, _ in self._failed_layers)

    def monitor_failed(self, monitor: str, is_guard: bool, error: Exception, layer: str | None = None) -> None:
        """A guard's failure always ends the run: training must not go on as if it were protected."""
        named = self._failed_layers.setdefault((monitor, type(error)), set())
        if layer and (len(named) < _MOST_LAYERS_NAMED or isinstance(error, MonitorError)):
            named.add(layer)
        reading = f", reading {layer if layer in named else 'further layers'}," if layer else ""
        self.failed(f"Monitor {monitor}{reading}", error, fatal=is_guard)


class RateLimit:
    """A filter that lets one message per monitor and kind of event through in any span of `gap` seconds."""

    def __init__(self, gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._gap = gap
        self._clock = clock
        self._last: dict[tuple[str, object], float] = {}
        self.held_back: dict[str, int] = {}

    def admit(self, monitor: str, text: str, kind: object = None) -> str | None:
        now = self._clock()
        if now - self._last.get((monitor, kind), -math.inf) < self._gap:
            self.held_back[monitor] = self.held_back.get(monitor, 0) + 1
            return None
        self._last[monitor, kind] = now
        more = self.held_back.pop(monitor, 0)
        return f"{text} It fired {plural(more, 'more time')} since the last message." if more else text
