"""The dispatch table at work: finds the jobs that are due at a hook, and reads for all of them at once."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from monitorkit.devices import plain_math
from monitorkit.hooks import HOOKS, Hook
from monitorkit.messages import Messages
from monitorkit.rules.guards import Guards
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.measuring import Collected
from monitorkit.runtime.reporter import Reporter
from monitorkit.runtime.track import Track
from monitorkit.sources.catalog import SOURCES

_AROUND_THE_STEP = ("on_after_backward", "on_before_optimizer_step")


class Dispatcher:
    def __init__(
        self,
        tracks: Sequence[Track],
        gatherer: Gatherer,
        guards: Guards,
        clock: Clock,
        reporter: Reporter,
        messages: Messages,
        device: torch.device,
    ) -> None:
        self._gatherer = gatherer
        self._guards = guards
        self._clock = clock
        self._reporter = reporter
        self._messages = messages
        self._device = device
        self.tracks = tracks
        self._table: dict[str, list[Track]] = {}
        for track in self.tracks:
            self._table.setdefault(track.job.hook.name, []).append(track)
        # By stage, the hooks with jobs that something has to be prepared for when the batch starts.
        self._prepared: dict[str | None, dict[Hook, None]] = {}
        for job in (track.job for track in tracks):
            passing = any(SOURCES[read.probe.source].layers in ("module", "whole") for read in job.reads.values())
            passing |= any(read.probe.source == "update" for read in job.reads.values())
            if job.hook.clock == "step" and (passing or job.spec.changes_step):
                self._prepared.setdefault(job.hook.stage, {})[job.hook] = None
        self._after_backward: dict[Track, Collected] = {}

    def due(self, hook: Hook) -> list[Track]:
        """The tracks that still want a reading at this hook in this step."""
        tracks = self._table.get(hook.name, [])
        if not tracks or hook.clock == "once":
            return tracks
        n = self._clock.n(hook)
        return [track for track in tracks if track.job.spec.next_due(n) == n and not track.has_read(n)]

    def idle_from(self, step: int) -> range:
        """The training steps from this one up to the next in which anything is due."""
        upcoming = (track.job.spec.next_due(step) for track in self.tracks if track.job.hook.in_training_batch)
        return range(step, int(min([*upcoming, sys.maxsize])))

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

    def run(self, hook: Hook, optimizer: int | None = None, ended: Callable[[Track], bool] | None = None) -> None:
        """Takes the due readings, and reports the pooled periods that have `ended`."""
        due = self.due(hook)
        if due and optimizer is not None:
            due = [track for track in due if track.job.optimizer == optimizer]
        if due and not self._clock.is_read(hook):
            due = []
        readings = self._last_backward(hook, optimizer) if self._after_backward else {}
        closing = [track for track in self.tracks if track.period != "step" and ended(track)] if ended else []
        if not (due or readings or closing):
            return
        with plain_math(self._device):
            by_job = self._gatherer.gather([track.job for track in due]) if due else {}
            # Manual optimisation may run several backwards. The last before an optimizer's step is the one to report.
            into = self._after_backward if hook.name == "on_after_backward" else readings
            into |= {track: by_job[track.job] for track in due}
            self._reporter.settle(readings, closing, self._clock.train_step, alone=self._clock.is_interrupted)

    def salvage(self) -> None:
        """Puts what the rings' collectors hold of a step that was cut short into the rings."""
        step = self._clock.train_step
        cut_short = [t for t in self.tracks if "ring" in t.job.spec.to and t.job.spec.next_due(step) == step]
        for track in (track for track in cut_short if track.last_read != step and track.job.spec.source != "grad"):
            with plain_math(self._device), suppress(Exception):  # the device itself may be what failed
                track.report(self._gatherer.gather([track.job])[track.job], step)

    def _last_backward(self, hook: Hook, optimizer: int | None) -> dict[Track, Collected]:
        """The readings of `on_after_backward` that have become final. Those that no step followed are dropped."""
        held = self._after_backward
        if hook.name == "on_before_optimizer_step":
            return {track: held.pop(track) for track in list(held) if track.job.optimizer == optimizer}
        if hook.name != "on_train_batch_end":
            return {}
        self._after_backward = {}
        return held if all(not track.job.optimizer for track in self.tracks) else {}
