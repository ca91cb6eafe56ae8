"""Ending the runs that `attach` began and that nothing closed."""

import atexit
import sys
from typing import Protocol
from weakref import WeakSet

from monitorkit.errors import MonitorError, in_brief
from monitorkit.messages import log


class Run(Protocol):
    def close_alone(self, error: BaseException | None = None) -> None: ...


_OPEN: WeakSet[Run] = WeakSet()
# Those whose model has been dropped. The collector may run in the middle of anything, so they wait for a quiet moment.
ABANDONED: list[Run] = []


def watch(run: Run) -> None:
    _OPEN.add(run)
    # The last to be registered runs first, and so before that of a W&B run which the values go to.
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def close_abandoned() -> None:
    while ABANDONED:
        _close(ABANDONED.pop(), None)


def _close_all() -> None:
    close_abandoned()
    is_interactive = hasattr(sys, "ps1")  # where the latest exception ended nothing
    for run in list(_OPEN):
        _close(run, None if is_interactive else getattr(sys, "last_value", None))


def _close(run: Run, error: BaseException | None) -> None:
    try:
        run.close_alone(error)
    except MonitorError as failure:
        log.warning("%s", in_brief(failure))
