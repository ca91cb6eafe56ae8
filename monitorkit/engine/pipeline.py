"""A reading's way from the device to its reports: the other ranks, the guards, one copy, and the rest on the host."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from monitorkit.devices import Download, traits
from monitorkit.distributed.exchange import Exchange
from monitorkit.engine.clock import Clock
from monitorkit.engine.formulas import Results
from monitorkit.engine.monitor import Monitor, Tick
from monitorkit.engine.program import Programs
from monitorkit.engine.tensor_monitors import RingMonitor
from monitorkit.messages import Messages
from monitorkit.plan.job import Job
from monitorkit.reducers.base import Pending
from monitorkit.rules.rule import Verdict
from monitorkit.sinks.base import Report
from monitorkit.sources.base import Sources

Readings = Mapping[Monitor, dict[str, Pending]]


class _Task(NamedTuple):
    """What is left to do for a monitor once `data` is on the host."""

    monitor: Monitor
    data: Any
    run: Callable[[Any], list[Report]]


class Pipeline:
    """The queue of readings between the device and the host.

    A step's readings leave in one copy when it ends, and are finished a step later, when that copy has long landed.
    Only a guard cannot wait that long. It reads the device at once or, if it is `decided_on_device`, tests its reading
    there and leaves the verdict to a fused optimizer.

    Which monitors meet the other ranks depends on the plan and the clock alone, never on what a rank has seen.
    """

    def __init__(
        self,
        sources: Sources,
        programs: Programs,
        decide: Callable[[Job, Verdict], None],
        decided_on_device: Collection[Monitor],
        clock: Clock,
        messages: Messages,
    ) -> None:
        self._sources = sources
        self._programs = programs
        self._decide = decide
        self._decided_on_device = decided_on_device
        self._clock = clock
        self._messages = messages
        self._device = sources.loop.device
        self._exchange = Exchange(sources.topology.rank, self._device)
        self._queued: list[_Task] = []
        self._in_flight: tuple[list[_Task], Download] | None = None
        self._landed: deque[_Task] = deque()
        self._reports: list[Report] = []

    def __bool__(self) -> bool:
        return bool(self._queued or self._in_flight or self._landed or self._reports)

    def submit(self, readings: Readings, closing: Sequence[Monitor], step: int, alone: bool = False) -> None:
        """Takes a hook's readings, and ends the `closing` periods at `step`.

        Args:
            alone: The other ranks may never come, as after an exception. What would need them is left out.
        """
        closing = [*closing, *(monitor for monitor in readings if monitor.period != "step" and self._is_last(monitor))]
        # Periods that are pooled on each rank take this reading in before they meet.
        self._enqueue({monitor: pending for monitor, pending in readings.items() if monitor.pools_locally})
        readings = {monitor: pending for monitor, pending in readings.items() if not monitor.pools_locally}
        if self._sources.topology.world > 1:
            readings = self._without_other_ranks(readings) if alone else self._all_reduce(readings, closing)
        self._enqueue(readings)

        for monitor in closing:
            if not (alone and monitor.job.exchanged and monitor.pools_locally):
                monitor.is_open = False
                conclude = partial(monitor.conclude_period, step=step)
                self._queued.append(self._task(monitor, [], monitor.measure_period, conclude))

    def _is_last(self, monitor: Monitor) -> bool:
        """A period need not wait for its end once it can have no further reading."""
        step, steps = self._clock.train_step, monitor.period
        following = monitor.schedule.next_due(step + 1)
        is_over = following == math.inf or (isinstance(steps, int) and following // steps > step // steps)
        return monitor.job.hook.in_training_batch and is_over

    def _enqueue(self, readings: Readings) -> None:
        urgent: list[_Task] = []
        scale = None
        for monitor, pending in readings.items():
            tick = monitor.tick(self._clock)
            if isinstance(monitor, RingMonitor):
                monitor.record(pending[monitor.job.own_key], tick)
                continue
            if monitor.minds_overflow and scale is None and self._sources.loss_scale.is_on:
                scale = self._sources.loss_scale.current()
            data = [pending, scale if monitor.minds_overflow else None]
            task = self._task(monitor, data, monitor.measure, partial(monitor.conclude, tick=tick))
            if monitor in self._decided_on_device:
                self._decide_on_device(task, tick)
            (urgent if self._is_urgent(monitor) else self._queued).append(task)
        if urgent:
            self._decide_on_host(urgent)

    def _is_urgent(self, monitor: Monitor) -> bool:
        """An autopsy can wait where a guard is decided on the device: its reading lands before the next update."""
        if monitor.changes_step:
            return monitor not in self._decided_on_device
        return monitor.wants_autopsy and monitor.job.hook.event != "batch_end" and not self._decided_on_device

    def _task(
        self, monitor: Monitor, data: list[Any], measure: Callable[..., Any], conclude: Callable[[Any], list[Report]]
    ) -> _Task:
        """The copy to the host comes before `measure`, or after it for a monitor that is early."""
        if monitor.is_early:
            return _Task(monitor, self._attempt(monitor, measure, *data), conclude)
        return _Task(monitor, data, lambda on_host: conclude(measure(*on_host)))

    def _attempt(self, monitor: Monitor, work: Callable[..., Any], *args: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return work(*args)
        except Exception as error:
            self._messages.monitor_failed(monitor.job.spec.name, monitor.job.spec.is_guard, error)
            return None

    def _decide_on_host(self, tasks: list[_Task]) -> None:
        download = self._attempt(max(tasks, key=lambda x: x.monitor.changes_step).monitor, self._download, tasks, True)
        for task, data in zip(tasks, download.result(), strict=True) if download else ():
            reports = self._attempt(task.monitor, task.run, data)
            if task.monitor.changes_step:
                assert task.monitor.verdict is not None
                self._decide(task.monitor.job, task.monitor.verdict)
            self._queued.append(_Task(task.monitor, None, lambda _, reports=reports: reports))  # type: ignore[misc]

    def _decide_on_device(self, task: _Task, tick: Tick) -> None:
        """The rule must have seen every earlier reading. The last step's copy is behind this step's queued work."""
        if any(queued.monitor is task.monitor for queued in self._queued):
            self._send()
        self._receive()
        self._decide(task.monitor.job, self._attempt(task.monitor, task.monitor.predict, task.data, tick))

    def end_step(self) -> list[Report]:
        """Sends off this step's readings, and returns the reports of those that have landed, without waiting."""
        self._send()
        if not traits(self._device).has_streams:
            self._receive()
        reports, self._reports = self._reports, []
        return reports

    def flush(self) -> list[Report]:
        """All reports, waiting for the device if need be."""
        self._send()
        self._receive()
        return self.end_step()

    def _download(self, tasks: list[_Task], blocking: bool) -> Download:
        with self._waiting() if blocking else nullcontext():
            return Download([task.data for task in tasks], self._device, blocking)

    def _waiting(self) -> Any:
        stopwatch = self._sources.stopwatch
        return stopwatch.waiting() if stopwatch.is_on else nullcontext()

    def _send(self) -> None:
        self._receive()
        if self._queued:
            tasks, self._queued = self._queued, []
            try:
                self._in_flight = tasks, self._download(tasks, blocking=not traits(self._device).has_streams)
            except Exception as error:
                for monitor in (task.monitor for task in tasks):
                    self._messages.monitor_failed(monitor.job.spec.name, monitor.job.spec.is_guard, error)

    def _receive(self) -> None:
        if self._in_flight is not None:
            (tasks, download), self._in_flight = self._in_flight, None
            with self._waiting():
                download.wait()
            self._landed += (task._replace(data=data) for task, data in zip(tasks, download.result(), strict=True))
        while self._landed:  # one at a time, so that an error which ends the run leaves the others to be flushed
            monitor, data, run = self._landed.popleft()
            self._reports += self._attempt(monitor, run, data) or ()

    def _all_reduce(self, readings: Readings, closing: Sequence[Monitor]) -> Readings:
        """Pools the readings and the periods that close across the ranks, all in one exchange."""
        steps = [monitor for monitor in readings if monitor.job.exchanged]
        periods = [monitor for monitor in closing if self._meets_to_close(monitor)]
        items = [(monitor.job, self._finished(monitor, readings[monitor])) for monitor in steps]
        pooled = self._exchange.pool(items + [(monitor.job, self._own_period(monitor)) for monitor in periods])
        for monitor, results in zip(periods, pooled[len(steps) :], strict=True):
            monitor.pooled = results
        readings = dict(readings)
        for monitor, results in zip(steps, pooled, strict=False):
            readings[monitor] = {key: Pending.done(result) for key, result in results.items()}
        return readings

    def _without_other_ranks(self, readings: Readings) -> Readings:
        left = {}
        for monitor, pending in readings.items():
            nothing = self._programs.nothing(monitor.job) if monitor.job.exchanged else {}
            left[monitor] = pending | {key: nothing[key] for key in monitor.job.exchanged}
        return left

    def _finished(self, monitor: Monitor, pending: dict[str, Pending]) -> Results:
        """A rank that fails here still has to meet the others."""

        def finish(pending: dict[str, Pending]) -> Results:
            return {key: result.finish(monitor.device) for key, result in pending.items()}

        return self._attempt(monitor, finish, pending) or finish(self._programs.nothing(monitor.job, is_invalid=True))

    def _meets_to_close(self, monitor: Monitor) -> bool:
        # In an evaluation another rank may have had a reading although this one had none.
        has_readings = monitor.is_open or monitor.job.hook.in_evaluation_batch
        return bool(monitor.job.exchanged) and monitor.pools_locally and has_readings

    def _own_period(self, monitor: Monitor) -> Results:
        return monitor.pooled or self._finished(monitor, self._programs.nothing(monitor.job))

    def open_periods(self, monitors: Sequence[Monitor]) -> dict[Monitor, Results]:
        """All ranks' open training periods together, for a checkpoint. Checksums hold only for one sharding."""
        saved = []
        for monitor in monitors:
            has_checksums = any(read.probe.kind == "checksums" for read in monitor.job.reads.values())
            if self._meets_to_close(monitor) and not (monitor.job.hook.in_evaluation_batch or has_checksums):
                saved.append(monitor)
        pooled = self._exchange.pool([(monitor.job, self._own_period(monitor)) for monitor in saved])
        return dict(zip(saved, pooled, strict=True))
