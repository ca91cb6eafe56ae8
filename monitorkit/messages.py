"""How monitorkit speaks to the user, and what becomes of an observer's failure."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from monitorkit.errors import MonitorError

log = logging.getLogger("monitorkit")


class Messages:
    """Says each thing once per run."""

    def __init__(self, on_error: str) -> None:
        self._raises = on_error == "raise"
        self._said: set[Hashable] = set()

    def once(self, text: str, *, topic: Hashable = None, level: int = logging.WARNING) -> None:
        topic = text if topic is None else topic
        if topic not in self._said:
            self._said.add(topic)
            log.log(level, "%s", text)

    def failed(self, who: str, error: Exception, topic: Hashable = None) -> None:
        """Reports an observer's failure: a warning the first time, or an error under `on_error: raise`."""
        text = f"{who} failed: {type(error).__name__}: {error}"
        if self._raises:
            raise MonitorError(text) from error
        self.once(f"{text}. Training goes on.", topic=topic or who)

    @contextmanager
    def guarding(self, who: str) -> Iterator[None]:
        try:
            yield
        except MonitorError:
            raise
        except Exception as error:
            self.failed(who, error)
