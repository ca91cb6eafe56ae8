"""Keeping the user's own rows in a W&B run whose step the monitors' rows move on."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from monitorkit.messages import SHOWN, log

_USERS_AXIS = "user/step"


def keep_users_rows(run: Any) -> None:
    """For the rest of the run: a row that is logged after the monitors have closed is as much at risk."""
    if isinstance(run.log, _KeepingLog):
        return
    wandb: Any = sys.modules["wandb"]
    keeping = _KeepingLog(run)
    if wandb.log == run.log:
        wandb.log = keeping
    run.log = keeping


class _KeepingLog:
    """A run's `log`, for a user whose steps are rarer than the monitors' rows, as with `step=epoch`.

    W&B has one step for all rows, and drops a row whose step has passed. From the first row that would be dropped, the
    user's step is logged as a metric, and is the x-axis of the user's keys.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._log = run.log
        self._last_step = 0
        self._moved_keys: set[str] | None = None

    def __call__(self, data: dict[str, Any], step: int | None = None, commit: bool | None = None, **more: Any) -> None:
        if step is None or step < self._last_step:  # W&B would drop the latter with no monitor too
            self._log(data, step, commit, **more)
            return
        self._last_step = step
        if self._moved_keys is None:
            if self._run.settings.mode == "shared" or step >= self._run.step:
                self._log(data, step, commit, **more)
                return
            self._moved_keys = set()
            log.info("W&B's step has passed yours, so your rows are charted against %s.", _USERS_AXIS, extra=SHOWN)
        for key in _flat_keys(data):
            if key not in self._moved_keys and "*" not in key:
                self._run.define_metric(key, step_metric=_USERS_AXIS)
                self._moved_keys.add(key)
        self._log({**data, _USERS_AXIS: step}, **more)


def _flat_keys(data: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """As W&B names those of nested dicts."""
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _flat_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"
