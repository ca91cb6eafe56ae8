"""The dispatch table at work: finds the due jobs at a hook, reads for all of them at once, and posts the results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from monitorkit.devices import plain_math
from monitorkit.hooks import HOOKS, Hook
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan
from monitorkit.rules.guards import Guards
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.measuring import Collected
from monitorkit.runtime.outbox import Outbox
from monitorkit.runtime.tensor_tracks import make_track
from monitorkit.runtime.track import Track
from monitorkit.sources.catalog import SOURCES

_AROUND_THE_STEP = ("on_after_backward", "on_before_optimizer_step")


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        gatherer: Gatherer,
        guards: Guards,
        clock: Clock,
        outbox: Outbox,
        messages: Messages,
        device: torch.device,
    ) -> None:
        self._gatherer = gatherer
        self._guards = guards
        self._clock = clock
        self._outbox = outbox
        self._messages = messages
        self._device = device
        self.tracks = [make_track(job, self._period(job), device) for job in plan.jobs]
        self._table: dict[str, list[Track]] = {}
        for track in self.tracks:
            self._table.setdefault(track.job.hook.name, []).append(track)
        # By stage, the hooks with jobs that something has to be prepared for when the batch starts.
        self._prepared: dict[str | None, dict[Hook, None]] = {}
        for job in plan.jobs:
            passing = any(SOURCES[read.probe.source].layers in ("module", "whole") for read in job.reads.values())
            if job.hook.clock == "step" and (passing or job.spec.changes_step):
                self._prepared.setdefault(job.hook.stage, {})[job.hook] = None
        self._idle: dict[str, tuple[int, float]] = {}  # by hook, a span of `n` in which nothing is due
        self._late: list[Callable[[], None]] = []
        self._after_backward: dict[Track, Collected] = {}

    def _period(self, job: Job) -> str:
        in_a_pass = self._clock.fitting and job.hook.stage == "validate" and job.hook.clock == "step"
        return "epoch" if in_a_pass and job.spec.over == "step" else job.spec.over

    def due(self, hook: Hook) -> list[Track]:
        """The tracks that still want a reading at this hook in this step."""
        tracks = self._table.get(hook.name, [])
        if not tracks or hook.clock == "once":
            return tracks
        n = self._clock.n(hook)
        since, until = self._idle.get(hook.name, (0, 0))
        if since <= n < until:
            return []
        upcoming = [track.job.spec.next_due(n) for track in tracks]
        self._idle[hook.name] = n, min(upcoming)
        return [track for track, due in zip(tracks, upcoming, strict=True) if due == n and not track.has_read(n)]

    def listen(self, batch_start: Hook, batch: Any) -> None:
        """Opens a batch for the jobs that are due within it."""
        if jobs := [track.job for hook in self._prepared.get(batch_start.stage, ()) for track in self.due(hook)]:
            n = self._clock.n(batch_start)
            with plain_math(self._device):
                self._gatherer.listen(jobs, n, batch)
                if any(job.spec.rule and job.spec.changes_step and n >= job.spec.rule.after for job in jobs):
                    self._guards.open_window(n)

    def explain_missed_hooks(self) -> None:
        """Under manual optimisation it is the module that decides which hooks a batch reaches."""
        n = self._clock.train_step
        for name in ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"):
            for track in self.due(HOOKS[name]):
                # A monitor that looks at every step loses nothing when an optimizer sits a batch out.
                sat_out = track.job.spec.every == 1 and name in _AROUND_THE_STEP
                if track.last_read != n and not sat_out:
                    text = (
                        f"Monitor {track.job.label} has no value at step {n}: the module's manual optimisation did "
                        f"not reach {name} for this optimizer in that batch."
                    )
                    self._messages.once(text, topic=(track.job, "missed"))

    def run(self, hook: Hook, optimizer: int | None = None) -> None:
        due = self.due(hook)
        if due and optimizer is not None:
            due = [track for track in due if track.job.optimizer == optimizer]
        if not due or not self._clock.is_read(hook):
            return
        with plain_math(self._device):
            by_job = self._gatherer.gather([track.job for track in due])
            collected = {track: by_job[track.job] for track in due if track.job in by_job}
            if hook.name == "on_after_backward":
                # Manual optimisation may run several. The last one before an optimizer's step is the one to report.
                self._after_backward |= collected
            else:
                self._settle(collected)

    def settle_backward(self, optimizer: int | None) -> None:
        """Reports the last backward for one optimizer or, with `None`, forgets those that no step followed."""
        if self._after_backward:
            tracks = [track for track in self._after_backward if optimizer in (None, track.job.optimizer)]
            collected = {track: self._after_backward.pop(track) for track in tracks}
            if optimizer is not None:
                with plain_math(self._device):
                    self._settle(collected)

    def close_periods(self, ended: Callable[[Track], bool], step: int) -> None:
        for track in self.tracks:
            if track.period != "step" and ended(track):
                with plain_math(self._device), self._messages.guarding_jobs([track.job]):
                    if result := track.close_period(step):
                        self._outbox.post(track.job, step, result)

    def settle_late(self) -> None:
        """Settles the readings that had to wait for the device's clock."""
        late, self._late = self._late, []
        for settle in late:
            with plain_math(self._device):
                settle()

    @property
    def has_late(self) -> bool:
        return bool(self._late)

    def _settle(self, collected: Mapping[Track, Collected]) -> None:
        for track, found in collected.items():
            hook = track.job.hook
            n, step = self._clock.n(hook), self._clock.step(hook)
            is_repeat = track.once_per_step and track.last_read == n
            track.last_read = n
            is_logged = not is_repeat and (hook.clock == "once" or track.job.spec.is_logged(n))
            settle = partial(self._settle_one, track, found, n, step, is_logged)
            if self._gatherer.is_late(track.job):
                self._late.append(settle)
            else:
                settle()

    def _settle_one(self, track: Track, found: Collected, n: int, step: int, is_logged: bool) -> None:
        job = track.job
        with self._messages.guarding_jobs([job]):
            found = self._gatherer.completed(job, found)
            if track.period != "step":
                track.pool(found)
                is_last = track.once_per_step and job.spec.next_due(n + 1) == math.inf
                if is_last and (result := track.close_period(step)):
                    self._outbox.post(job, step, result)
                return
            result = track.report(found, step, self._gatherer.overflowed(job, found) if job.spec.rule else None)
            if result.verdict is not None and job.spec.changes_step:
                self._guards.submit(job, result.verdict)
            if is_logged:
                self._outbox.post(job, step, result)
            elif result.verdict is not None:
                self._outbox.post(job, step, replace(result, columns={}, tensors={}, is_logged=False))
