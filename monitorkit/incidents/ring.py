"""The last steps' readings, kept on the device and never logged."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit.collectors.trace import Event, Trace
from monitorkit.plan.job import Job
from monitorkit.runtime.measuring import Collected
from monitorkit.runtime.reports import Result
from monitorkit.runtime.track import Track
from monitorkit.stats.catalog import Stat
from monitorkit.stats.reading import Reading

STEPS = 50


class _Frame(NamedTuple):
    step: int
    events: list[Event]
    readings: dict[str, Reading]


class RingTrack(Track):
    def __init__(self, job: Job, period: str, device: torch.device) -> None:
        super().__init__(job, period, device)
        # On an accelerator a firing is seen one step late.
        self._frames: deque[_Frame] = deque(maxlen=STEPS + 1)

    def report(self, collected: Collected, step: int, overflowed: Tensor | None = None) -> Result:
        found = collected[self.job.own_key]
        if not isinstance(found, Trace):  # the facts of the run
            readings = {key: column for key, column in self._measure(collected).items() if isinstance(column, Reading)}
            self._frames.append(_Frame(step, [Event(self.job.groups[0], 0, 0)], readings))
        elif found.events:
            stats = (stat.stat for stat in self.job.spec.stats)
            readings = {stat.name: Reading.of(stat, found.summary) for stat in stats if isinstance(stat, Stat)}
            self._frames.append(_Frame(step, found.events, readings))
        return Result(is_logged=False)

    def dump(self, last_step: int) -> list[dict[str, Any]]:
        """The frames up to a step, as plain data. This reads the device."""
        return [
            {
                "monitor": self.job.label,
                "source": self.job.spec.source,
                "step": frame.step,
                **dict(zip(Event._fields, map(list, zip(*frame.events, strict=True)), strict=True)),
                "stats": {stat: _plain(reading) for stat, reading in frame.readings.items()},
            }
            for frame in [frame for frame in self._frames if frame.step <= last_step][-STEPS:]
        ]


def _plain(reading: Reading) -> list[float | None]:
    return [
        value if known else None for value, known in zip(reading.value.tolist(), reading.known.tolist(), strict=True)
    ]
