"""The monitors whose results are more than a number per group: vectors, whole tensors, or a ring of steps."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitorkit.devices import CPU
from monitorkit.engine.formulas import Columns, Results
from monitorkit.engine.monitor import Measurement, Monitor, Tick
from monitorkit.plan.job import Job, read_key
from monitorkit.reducers.base import Pending
from monitorkit.reducers.summaries import Call
from monitorkit.sinks.base import Report
from monitorkit.stats.catalog import TOP_CHANNELS, Stat, digest_keys
from monitorkit.stats.summary import Reading

RING_STEPS = 50


class ChannelMonitor(Monitor):
    """A job whose stats are per-channel vectors. They go to a file, and a digest of the first to the charts."""

    def _columns(self, results: Results) -> Columns:
        columns: Columns = {}
        for stat in self.job.spec.stats:
            found = results[read_key(self.job.spec, stat.terms[0])]
            for (group, width), summary in found.items():
                if (group, 0) in found:  # a layer of the group could not be read
                    continue
                parts = [Reading.of(term.stat, summary) for term in stat.terms if isinstance(term.stat, Stat)]
                columns[group, width, stat.key] = parts[0].over(parts[1]) if parts[1:] else parts[0]
                if (group, width, "alive") not in columns:
                    columns[group, width, "alive"] = Reading((summary["absmax"] != 0).double(), summary["count"] > 0)
        return columns

    def _derive(self, plain: dict[Any, Any]) -> tuple[Columns, dict[str, dict[str, Tensor]]]:
        stats = [stat.key for stat in self.job.spec.stats]
        widths: dict[int, list[int]] = {}
        for group, width in sorted({key[:2] for key in plain}):
            widths.setdefault(group, []).append(width)

        tensors: dict[str, dict[str, Tensor]] = {}
        digests = []
        for group, name in enumerate(self.job.groups):
            seen = widths.get(group, [])
            for width in seen:
                vectors = tensors[name if len(seen) == 1 else f"{name}@{width}"] = {}
                for stat in stats:
                    value, known = plain[group, width, stat]
                    vectors[stat] = torch.from_numpy(np.where(known, value, np.nan))
            digests.append(_digest(*([plain[group, width, key] for width in seen] for key in (stats[0], "alive"))))

        columns: Columns = {}
        for key, cells in zip(digest_keys(stats[0]), zip(*digests, strict=True), strict=True):
            known = np.array([cell is not None for cell in cells])
            columns[key] = Reading(np.array([0.0 if cell is None else cell for cell in cells], dtype=float), known)
        return columns, tensors


def _digest(vectors: Sequence[Reading], alive: Sequence[Reading]) -> list[Any]:
    """One group's values for `digest_keys`. A group has several vectors if it was seen at several widths."""
    values = np.concatenate([np.empty(0), *(value[known] for value, known in vectors)])
    channels = np.concatenate([np.empty(0), *(known.nonzero()[0] for _, known in vectors)])
    order = np.lexsort((-abs(values), ~np.isnan(values)))  # NaN counts as the largest magnitude
    top = [*channels[order[:TOP_CHANNELS]], *[None] * TOP_CHANNELS][:TOP_CHANNELS]
    largest = values[order[0]] if len(order) else None
    median = abs(values[order[len(order) // 2]]) if len(order) else 0
    is_alive = np.concatenate([np.empty(0), *(value[known] for value, known in alive)])
    dead_share = (is_alive == 0).mean() if len(is_alive) else None
    return [largest, *top, abs(values[order[0]]) / median if median != 0 else None, dead_share]


class FeatureMonitor(Monitor):
    """A job that keeps whole tensors."""

    def _columns(self, results: Results) -> Columns:
        return results[self.job.own_key].drain()

    def _report(self, plain: dict[Any, Any], measurement: Measurement, tick: Tick) -> list[Report]:
        tensors = {}
        for group, by_stat in plain.items():
            tensors[self.job.groups[group]] = {stat: tensor.clone() for stat, tensor in by_stat.items()}
        return (
            [Report(self.job, tick.step, self.job.groups, {}, tensors, is_empty=not tensors)] if tick.is_logged else []
        )

    def state_dict(self, all_ranks: Results | None = None) -> dict[str, Any]:
        """Features are too large for a checkpoint."""
        return {}


class RingMonitor(Monitor):
    """A job that keeps its last steps' raw readings on the device. Nothing is finished until an incident asks."""

    def __init__(self, job: Job, period: str | int, is_early: bool, device: torch.device) -> None:
        super().__init__(job, period, False, device)
        # On an accelerator a firing is seen one step late.
        self._frames: deque[tuple[int, Pending]] = deque(maxlen=RING_STEPS + 1)

    def record(self, pending: Pending, tick: Tick) -> None:
        self._frames.append((tick.step, pending))

    def dump(self, last_step: int, steps: int = RING_STEPS) -> list[dict[str, Any]]:
        """The frames up to a step, as plain data. This reads the device."""
        frames = []
        kept = [frame for frame in self._frames if frame[0] <= last_step][-RING_STEPS:]
        for step, pending in kept if steps >= RING_STEPS else [x for x in kept if x[0] > last_step - steps]:
            result = pending.finish(CPU)
            if isinstance(result, tuple):
                calls, result = result
            else:  # the facts of the run
                calls = [Call(self.job.groups[0], 0, 0)]
            if calls:
                frame = {"monitor": self.job.label, "source": self.job.spec.source, "step": step}
                frame |= zip(Call._fields, map(list, zip(*calls, strict=True)), strict=True)
                columns = self._columns({self.job.own_key: result})
                frames.append(frame | {"stats": {key: _plain(*column) for key, column in columns.items()}})
        return frames


def _plain(values: Tensor, known: Tensor) -> list[float | None]:
    return [value if is_known else None for value, is_known in zip(values.tolist(), known.tolist(), strict=True)]
