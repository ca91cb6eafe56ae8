"""The sinks of a loop that has no loggers: a function, or whichever W&B run is active."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from monitorkit.sinks.base import Histogram, Sink
from monitorkit.sinks.wandb import WandbSink

_AXIS = "trainer/global_step"


class FunctionSink(Sink):
    """A function of a step's numbers and the step."""

    name = "The log function"

    def __init__(self, function: Callable[[dict[str, float], int], object]) -> None:
        self._function = function

    def log(self, step: int, values: Mapping[str, float | Histogram]) -> None:
        if numbers := {key: value for key, value in values.items() if isinstance(value, float)}:
            self._function(numbers, step)


def active_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def joining_sink(run: Any) -> WandbSink:
    """Its rows join the user's next one, so W&B's step moves on only if a second of ours comes before that."""
    pending: tuple[int, int] | None = None  # W&B's step, and ours

    def log_row(row: dict[str, Any], step: int) -> None:
        nonlocal pending
        if pending is not None and pending[0] == run.step and pending[1] != step:
            run.log({}, commit=True)
        run.log(row | {_AXIS: step}, commit=False)
        pending = run.step, step

    return WandbSink(lambda: run, log_row, "", _AXIS)
