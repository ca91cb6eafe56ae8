"""The flight recorder's memory: each `to: ring` job's last steps, as raw readings on the device."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from monitorkit.devices import CPU
from monitorkit.engine.formulas import compile_formula
from monitorkit.plan.job import Job
from monitorkit.reducers.base import Pending
from monitorkit.reducers.summaries import Call

RING_STEPS = 50

Frame = dict[str, Any]  # one job's rows of one step, as plain data


class Ring:
    """Nothing in it is finished, or read from the device, until an incident asks."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._formulas = [compile_formula(job.spec, stat, CPU) for stat in job.spec.plain_stats.values()]
        # On an accelerator a firing is seen one step late.
        self._readings: deque[tuple[int, Pending]] = deque(maxlen=RING_STEPS + 1)

    def keep(self, step: int, pending: Pending) -> None:
        self._readings.append((step, pending))

    def frames(self, last_step: int, steps: int = RING_STEPS) -> list[Frame]:
        """Those of the steps up to `last_step`. This reads the device."""
        kept = [reading for reading in self._readings if reading[0] <= last_step][-RING_STEPS:]
        if steps < RING_STEPS:
            kept = [reading for reading in kept if reading[0] > last_step - steps]
        frames = [self._frame(step, pending.finish(CPU)) for step, pending in kept]
        return [frame for frame in frames if frame is not None]

    def _frame(self, step: int, result: Any) -> Frame | None:
        if isinstance(result, tuple):
            calls, result = result
        else:  # the facts of the run
            calls = [Call(self.job.groups[0], 0, 0)]
        if not calls:
            return None
        frame: Frame = {"monitor": self.job.label, "source": self.job.spec.source, "step": step, "stats": {}}
        for field, column in zip(Call._fields, zip(*calls, strict=True), strict=True):
            frame[field] = list(column)
        for formula in self._formulas:
            for key, (values, known) in formula({self.job.own_key: result}).items():
                frame["stats"][key] = _plain(values, known)
        return frame


def frames_of(rings: Sequence[Ring], last_step: int, steps: int) -> list[Frame]:
    return [frame for ring in rings for frame in ring.frames(last_step, steps)]


def _plain(values: Tensor, known: Tensor) -> list[float | None]:
    return [value if is_known else None for value, is_known in zip(values.tolist(), known.tolist(), strict=True)]
