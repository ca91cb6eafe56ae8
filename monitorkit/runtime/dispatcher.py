"""The dispatch table at work: finds the due jobs at a hook, reads for all of them at once, and posts the results."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from monitorkit.devices import plain_math
from monitorkit.hooks import Hook
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.outbox import Outbox
from monitorkit.runtime.track import Collected, Track, make_track


class Dispatcher:
    def __init__(
        self, plan: Plan, gatherer: Gatherer, clock: Clock, outbox: Outbox, messages: Messages, device: torch.device
    ) -> None:
        self._gatherer = gatherer
        self._clock = clock
        self._outbox = outbox
        self._messages = messages
        self._device = device
        self.tracks = [make_track(job, self._period(job), device) for job in plan.jobs]
        self._table: dict[str, list[Track]] = {}
        for track in self.tracks:
            self._table.setdefault(track.job.hook.name, []).append(track)
        self._idle: dict[str, tuple[int, float]] = {}  # by hook, a span of `n` in which nothing is due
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
        done = n if hook.stage == "train" and hook.clock == "step" else -1
        return [track for track, due in zip(tracks, upcoming, strict=True) if due == n and track.last_read != done]

    def listen(self, batch_end: Hook, batch: Any) -> None:
        """Opens a batch for the activation monitors that are due at its end."""
        if due := self.due(batch_end):
            with plain_math(self._device):
                self._gatherer.listen([track.job for track in due], self._clock.n(batch_end), batch)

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

    def close_periods(self, ended: Callable[[Track], bool]) -> None:
        for track in self.tracks:
            if track.period != "step" and ended(track):
                with plain_math(self._device), self._messages.guarding_jobs([track.job]):
                    if result := track.close_period():
                        self._outbox.post(track.job, self._clock.train_step, result)

    def _settle(self, collected: Mapping[Track, Collected]) -> None:
        for track, found in collected.items():
            job, hook = track.job, track.job.hook
            track.last_read = n = self._clock.n(hook)
            with self._messages.guarding_jobs([job]):
                if track.period != "step":
                    track.pool(found)
                    continue
                result = track.report(found)
                if hook.clock == "once" or job.spec.is_logged(n):
                    self._outbox.post(job, self._clock.step(hook), result)
