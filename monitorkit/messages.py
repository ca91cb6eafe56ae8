"""How monitorkit speaks to the user, and what becomes of an observer's failure."""

import logging
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from monitorkit.errors import FailedAssertion, MonitorError
from monitorkit.plan.job import Job

log = logging.getLogger("monitorkit")

_MOST_LAYERS_NAMED = 3


class Messages:
    """Says each thing once per run."""

    def __init__(self, on_error: str) -> None:
        self._raises = on_error == "raise"
        self._failed_layers: dict[tuple[str, type], set[str]] = {}
        self._said: set[Hashable] = set()

    def once(self, text: str, *, topic: Hashable = None, level: int = logging.WARNING) -> None:
        topic = text if topic is None else topic
        if topic not in self._said:
            self._said.add(topic)
            log.log(level, "%s", text)

    def failed(self, who: str, error: Exception, *, fatal: bool = False) -> None:
        """Reports an observer's failure: a warning the first time, or an error under `on_error: raise`."""
        if type(error) is FailedAssertion and not error.is_placed:
            raise error.placed(who) from error.__cause__
        if isinstance(error, MonitorError):
            raise error
        text = f"{who} failed: {type(error).__name__}: {error}"
        if fatal or self._raises:
            raise MonitorError(text) from error
        self.once(f"{text}. Training goes on.", topic=who)

    def has_failed(self, monitor: str) -> bool:
        return any(name == monitor for name, _ in self._failed_layers)

    def job_failed(self, jobs: Iterable[Job], error: Exception, layer: str | None = None) -> None:
        """A guard's failure always ends the run: training must not go on as if it were protected."""
        for spec in (job.spec for job in jobs):
            who = f"Monitor {spec.name}, reading {layer}," if layer else f"Monitor {spec.name}"
            named = self._failed_layers.setdefault((spec.name, type(error)), set())
            is_fatal = spec.rule is not None and spec.rule.is_guard
            if (
                layer
                and layer not in named
                and len(named) >= _MOST_LAYERS_NAMED
                and not isinstance(error, MonitorError)
            ):
                who = f"Monitor {spec.name}, reading further layers,"
            elif layer:
                named.add(layer)
            self.failed(who, error, fatal=is_fatal)

    @contextmanager
    def guarding(self, who: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(who, error)

    @contextmanager
    def guarding_jobs(self, jobs: Iterable[Job]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.job_failed(jobs, error)
