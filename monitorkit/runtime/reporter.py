"""Takes a hook's readings through pooling, the other ranks and the rules, to the outbox."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from monitorkit.devices import plain_math
from monitorkit.distributed.exchange import Exchange
from monitorkit.messages import Messages
from monitorkit.rules.guards import Guards
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.measuring import Collected
from monitorkit.runtime.outbox import Outbox
from monitorkit.runtime.track import Track


class Reporter:
    """Which tracks meet the other ranks depends on the plan and the clock alone, never on what a rank has seen."""

    def __init__(
        self,
        gatherer: Gatherer,
        exchange: Exchange,
        guards: Guards,
        clock: Clock,
        outbox: Outbox,
        messages: Messages,
        device: torch.device,
    ) -> None:
        self._gatherer = gatherer
        self._exchange = exchange
        self._guards = guards
        self._clock = clock
        self._outbox = outbox
        self._messages = messages
        self._device = device
        self.late: list[Callable[[], None]] = []  # readings that wait for the device's clock

    def settle(self, readings: Mapping[Track, Collected], closing: Sequence[Track], step: int, alone: bool) -> None:
        """
        Args:
            step: That of the periods that close.
            alone: The other ranks may never come, as after an exception. What would need them is left out.
        """
        closing = [*closing, *(track for track in readings if self._is_last(track))]
        now: dict[Track, Collected] = {}
        for track, found in readings.items():
            if not track.job.exchanged:
                self._accept(track, found)
            elif track.pools_locally:
                self._accept(track, self._gatherer.completed(track.job, found))
            elif alone:
                self._accept(track, found | self._without_exchanged(track))
            else:
                now[track] = self._gatherer.completed(track.job, found)
        meeting = [] if alone else [track for track in closing if self._meets_to_close(track)]
        items = [*now.items(), *((track, self._own_period(track)) for track in meeting)]
        pooled = self._exchange.pool([(track.job, found) for track, found in items])
        for track, found in zip(now, pooled, strict=False):
            self._accept(track, found)
        for track, found in zip(meeting, pooled[len(now) :], strict=True):
            track.pooled = found

        if closing:
            self.settle_late()
        for track in closing:
            if not (alone and track.job.exchanged and track.pools_locally):
                with self._messages.guarding_jobs([track.job]):
                    if result := track.close_period(step):
                        self._outbox.post(track.job, step, result)

    def open_periods(self, tracks: Sequence[Track]) -> dict[Track, Collected]:
        """All ranks' open training periods together, for a checkpoint. Checksums hold only for one sharding."""
        saved = [
            track
            for track in tracks
            if self._meets_to_close(track) and not track.job.hook.in_evaluation_batch
            if all(read.probe.kind != "checksums" for read in track.job.reads.values())
        ]
        with plain_math(self._device):
            pooled = self._exchange.pool([(track.job, self._own_period(track)) for track in saved])
        return dict(zip(saved, pooled, strict=True))

    def settle_late(self) -> None:
        late, self.late = self.late, []
        for conclude in late:
            with plain_math(self._device):
                conclude()

    def _is_last(self, track: Track) -> bool:
        """A period need not wait for its end once the monitor's `stop` leaves it no further reading."""
        n, job = self._clock.train_step, track.job
        return track.period != "step" and job.hook.in_training_batch and job.spec.next_due(n + 1) == math.inf

    def _meets_to_close(self, track: Track) -> bool:
        # In an evaluation another rank may have had a reading although this one had none.
        return (
            bool(track.job.exchanged) and track.pools_locally and (track.is_open or track.job.hook.in_evaluation_batch)
        )

    def _own_period(self, track: Track) -> Collected:
        return track.pooled or self._gatherer.nothing_for(track.job)

    def _without_exchanged(self, track: Track) -> Collected:
        nothing = self._gatherer.nothing_for(track.job)
        return {key: nothing[key] for key in track.job.exchanged}

    def _accept(self, track: Track, found: Collected) -> None:
        hook = track.job.hook
        n = self._clock.n(hook)
        is_repeat = hook.in_training_batch and track.last_read == n
        track.last_read = n
        is_logged = not is_repeat and (hook.clock == "once" or track.job.spec.is_logged(n))
        conclude = partial(self._conclude, track, found, self._clock.step(hook), is_logged, is_repeat)
        if self._gatherer.is_late(track.job):
            self.late.append(conclude)
        else:
            conclude()

    def _conclude(self, track: Track, found: Collected, step: int, is_logged: bool, is_repeat: bool) -> None:
        job = track.job
        with self._messages.guarding_jobs([job]):
            found = self._gatherer.completed(job, found)
            if track.period != "step":
                track.pool(found)
                return
            result = track.report(found, step, self._gatherer.overflowed(job, found) if job.spec.rule else None)
            if result.verdict is not None and job.spec.changes_step:
                self._guards.submit(job, result.verdict)
            if is_logged and result.is_logged:
                self._outbox.post(job, step, result)
            elif result.verdict is not None:
                self._outbox.post(
                    job, step, replace(result, columns={}, tensors={}, is_logged=False, is_repeat=is_repeat)
                )
