"""The dispatch table at work: finds the due jobs at a hook, reads for all of them at once, and posts the results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from monitorkit.devices import plain_math
from monitorkit.hooks import Hook
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan, Probe, Read
from monitorkit.plan.layers import Layer
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.outbox import Outbox
from monitorkit.runtime.sweep import Sweep
from monitorkit.runtime.track import Summaries, Track
from monitorkit.sources.base import Reader
from monitorkit.stats.summary import Summary

# Schedules that share no beat make many sets of due jobs; the layouts of this many are kept.
_MOST_LAYOUTS = 64


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        readers: Mapping[str, Reader],
        clock: Clock,
        outbox: Outbox,
        messages: Messages,
        device: torch.device,
    ) -> None:
        self._readers = readers
        self._clock = clock
        self._outbox = outbox
        self._messages = messages
        self._device = device
        self.tracks = [Track(job, self._period(job)) for job in plan.jobs]
        self._table: dict[str, list[Track]] = {}
        for track in self.tracks:
            self._table.setdefault(track.job.hook.name, []).append(track)
        self._idle: dict[str, tuple[int, float]] = {}  # by hook, a span of `n` in which nothing is due
        self._owner = {read: job for job in plan.jobs for read in job.reads.values()}
        self._sweeps: dict[tuple[Read, ...], Sweep] = {}
        self._after_backward: dict[Track, Summaries] = {}

    def _period(self, job: Job) -> str:
        in_a_pass = self._clock.fitting and job.hook.stage == "validate" and job.hook.clock == "step"
        return "epoch" if in_a_pass and job.spec.over == "step" else job.spec.over

    def due(self, hook: Hook) -> list[Track]:
        tracks = self._table.get(hook.name, [])
        if not tracks or hook.clock == "once":
            return tracks
        n = self._clock.n(hook)
        since, until = self._idle.get(hook.name, (0, 0))
        if since <= n < until:
            return []
        upcoming = [track.job.spec.next_due(n) for track in tracks]
        self._idle[hook.name] = n, min(upcoming)
        may_repeat = hook.stage == "train" and hook.clock == "step"
        tracks = [
            t for t, due in zip(tracks, upcoming, strict=True) if due == n and not (may_repeat and t.last_read == n)
        ]
        return tracks if tracks and self._clock.is_read(hook) else []

    def run(self, hook: Hook, optimizer: int | None = None) -> None:
        due = self.due(hook)
        if due and optimizer is not None:
            due = [track for track in due if track.job.optimizer == optimizer]
        if not due:
            return
        with plain_math(self._device):
            summaries = self._read(due, hook)
            if hook.name == "on_after_backward":
                # Manual optimisation may run several. The last one before an optimizer's step is the one to report.
                self._after_backward |= summaries
            else:
                self._settle(summaries)

    def settle_backward(self, optimizer: int | None) -> None:
        """Reports the last backward for one optimizer or, with `None`, forgets those that no step followed."""
        if self._after_backward:
            tracks = [track for track in self._after_backward if optimizer in (None, track.job.optimizer)]
            summaries = {track: self._after_backward.pop(track) for track in tracks}
            if optimizer is not None:
                with plain_math(self._device):
                    self._settle(summaries)

    def close_periods(self, ended: Callable[[Track], bool]) -> None:
        for track in self.tracks:
            if track.period != "step" and ended(track):
                with plain_math(self._device), self._guarding([track.job]):
                    if readings := track.close_period():
                        self._outbox.post(track.job, self._clock.train_step, readings)

    def _read(self, due: Sequence[Track], hook: Hook) -> dict[Track, Summaries]:
        by_probe: dict[Probe, list[Read]] = {}
        for track in due:
            for read in track.job.reads.values():
                by_probe.setdefault(read.probe, []).append(read)
        pooled: dict[Read, Summary] = {}
        for probe, reads in by_probe.items():
            with self._guarding(self._owner[read] for read in reads):
                sweep = self._sweep(tuple(reads))
                batches = list(self._readers[probe.source].read(sweep.layers, probe, hook.name))
                pooled |= sweep.run(batches, partial(self._layer_failed, sweep))
        return {
            track: {source: pooled[read] for source, read in track.job.reads.items()}
            for track in due
            if all(read in pooled for read in track.job.reads.values())
        }

    def _sweep(self, reads: tuple[Read, ...]) -> Sweep:
        sweep = self._sweeps.pop(reads, None)
        if sweep is None or sweep.is_outdated:
            sweep = Sweep(reads, self._device)
        self._sweeps[reads] = sweep
        if len(self._sweeps) > _MOST_LAYOUTS:
            del self._sweeps[next(iter(self._sweeps))]
        return sweep

    def _settle(self, summaries: Mapping[Track, Summaries]) -> None:
        for track, by_source in summaries.items():
            job, hook = track.job, track.job.hook
            track.last_read = n = self._clock.n(hook)
            with self._guarding([job]):
                if track.period != "step":
                    track.pool(by_source)
                elif hook.clock == "once" or job.spec.is_logged(n):
                    self._outbox.post(job, self._clock.step(hook), track.measure(by_source))

    def _guarding(self, jobs: Iterable[Job]) -> AbstractContextManager[None]:
        return self._messages.guarding(_names(jobs))

    def _layer_failed(self, sweep: Sweep, layer: Layer, error: Exception) -> None:
        jobs = (self._owner[read] for read in sweep.readers_of(layer))
        self._messages.failed(f"{_names(jobs)}, reading {layer.name},", error, topic=layer)


def _names(jobs: Iterable[Job]) -> str:
    return "Monitor " + " and ".join(dict.fromkeys(job.spec.name for job in jobs))
