"""The engine: at each hook, it finds the monitors that are due and runs their program."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from monitorkit.devices import plain_math
from monitorkit.engine.active_sources import ActiveSources
from monitorkit.engine.checkpoint import SavedState
from monitorkit.engine.clock import Clock
from monitorkit.engine.manual import LastBackward, ManualSchedule
from monitorkit.engine.monitor import Monitor
from monitorkit.engine.pipeline import Pipeline, Receiver
from monitorkit.engine.program import Programs
from monitorkit.engine.table import DispatchTable
from monitorkit.hooks import HOOKS, Hook, hook_name
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan
from monitorkit.rules.backups import BufferBackup
from monitorkit.rules.guards import Guards
from monitorkit.sinks.base import Report
from monitorkit.sources import timing
from monitorkit.sources.base import Sources

_AROUND_BACKWARD = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
_BEFORE_STEP = HOOKS["on_before_optimizer_step"]


class Engine:
    """One plan, compiled for one loop. A session calls `on` at each of the loop's hooks.

    Args:
        backup: Gets the buffers as each window begins, if a rule needs the step as it was before the update.
    """

    def __init__(
        self, plan: Plan, sources: Sources, clock: Clock, backup: BufferBackup, receiver: Receiver, messages: Messages
    ) -> None:
        self.sources = sources
        self.clock = clock
        self._receiver = receiver
        self._messages = messages
        self.table = DispatchTable(plan, sources, clock)
        with plain_math(sources.loop.device):
            self.programs = Programs(plan, sources, messages)
            self._active = ActiveSources(plan, sources)

        is_manual = sources.loop.is_manual and bool(self.table.in_batch["train"])
        self._guards: Guards | None = None
        self._manual: ManualSchedule | None = None
        if is_manual or any(monitor.precedes_step for monitor in self.table.monitors):
            self._guards = Guards(plan, sources, backup, lambda optimizer: self.on(_BEFORE_STEP, (optimizer,)))
            sources.cleanup.callback(self._guards.close)
            sources.cleanup.enter_context(sources.loop.watching_optimization(self._end_optimization))
            if is_manual:
                self._manual = ManualSchedule(self.table.in_batch["train"], sources, self._guards.stepped, messages)
        self.pipeline = Pipeline(self.table, self.programs, sources, self._guards, receiver, clock, messages)
        self.state = SavedState(self.table.monitors, self._active.all, sources, self.pipeline, clock)

        self._last_backward = LastBackward(self.table.monitors) if "on_after_backward" in self.table.by_hook else None
        self._even_when_idle = self._bookkeeping()
        self._passed_over = {x for x in _AROUND_BACKWARD if not (x in self.table.by_hook or self._active.by_hook[x])}
        self._idle = range(0)
        self.on = self._timed if sources.stopwatch.is_on else self._on

    def _bookkeeping(self) -> dict[str, list[Callable[..., None]]]:
        calls = {name: [call] for name, call in self.sources.loss_scale.callbacks().items()}
        calls["on_train_start"] = [self.table.count_from_launch]
        if self._guards:
            calls.setdefault("on_train_batch_start", []).append(self._guards.on_train_batch_start)
            calls.setdefault("on_before_optimizer_step", []).append(self._guards.on_before_optimizer_step)
        return calls

    def _timed(self, hook: Hook, args: Sequence[Any]) -> None:
        watch = self.sources.stopwatch
        start, waited = timing.clock(), watch.waited_secs
        watch.mark(hook.name, self.clock.train_step)
        self._on(hook, args)
        if hook.in_training_batch:
            watch.spent(timing.clock() - start, watch.waited_secs - waited, after_batch=hook.event == "batch_end")

    def _on(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        for call in self._even_when_idle.get(name, ()):
            call(*args)
        if name in self._passed_over or (hook.in_training_batch and self.clock.train_step in self._idle):
            return
        with plain_math(self.sources.loop.device):
            self._dispatch(hook, args)
        if hook.clock != "step":
            self.flush()
            if self._manual and name == "on_train_end":
                self._manual.end_run()
        elif hook.event == "batch_end":
            self._end_batch(hook)

    def _dispatch(self, hook: Hook, args: Sequence[Any]) -> None:
        if self._active.by_hook[hook.name]:
            self._active.notify(hook.name, args)
        if hook.event in ("batch_start", "batch_end") or hook.clock == "epoch":
            for source in self._active.listening:  # also at a start: a batch that was cut short has no end
                source.stop_listening()
            self.programs.workspace.backend.forget()
        if hook.event == "batch_start":
            self._start_batch(hook, args[0])

        optimizer = self.sources.optimizers.index(args[0]) if hook.per_optimizer and args else None
        is_read = hook.name in self.table.by_hook and self.clock.is_read(hook)
        readings = self.pipeline.read(hook, self.due(hook, optimizer)) if is_read else {}
        if self._last_backward:
            readings = self._last_backward.final(hook, optimizer, readings)
        closing = [] if hook.clock == "step" else self._periods_ending(hook)
        if readings or closing:
            self.pipeline.submit(readings, closing, self.clock.train_step, alone=self.sources.loop.is_interrupted())
        if hook is _BEFORE_STEP and optimizer is not None and self._guards:
            self.pipeline.announce_events(next_update=self.clock.train_step)
            self._guards.clip(optimizer)

    def due(self, hook: Hook, optimizer: int | None = None) -> list[Monitor]:
        """The monitors that still want a reading at this hook in this step."""
        monitors = self.table.by_hook.get(hook.name, [])
        if hook.clock == "once":
            return monitors
        n = self.clock.n(hook)
        due = [x for x in monitors if x.is_due(n) and (optimizer is None or x.job.optimizer == optimizer)]
        return [monitor for monitor in due if self._manual.admits(monitor, n)] if self._manual else due

    def _periods_ending(self, hook: Hook) -> list[Monitor]:
        if hook.event == "epoch_end":
            return [x for x in self.table.monitors if x.period == "epoch" and x.job.hook.stage == hook.stage]
        if hook.name in ("on_exception", hook_name(self.sources.loop.stage, "end")):
            return [x for x in self.table.monitors if x.is_open or x.period == "run"]
        return []

    def _start_batch(self, hook: Hook, batch: Any) -> None:
        n = self.clock.n(hook)
        if hook.stage == "train" and self.state.restored_epoch is not None:
            self.state.end_restored_epoch()
        due: dict[tuple[Hook, int | None], list[Job]] = {}
        for monitor in self.table.in_batch.get(hook.stage, ()):
            if monitor.is_due(n):
                job = monitor.job
                if job.hook in self._active.listened_hooks:
                    due.setdefault((job.hook, job.optimizer), []).append(job)
                if monitor.precedes_step and self._guards and job.spec.rule and n >= job.spec.rule.after:
                    self._guards.open_window()
        for jobs in due.values():
            self.programs.get(tuple(jobs)).listen(hook.stage, n, self.clock.micro_batch)
        if self._active.take_batches or self._receiver.takes_batches:
            self.sources.loop.forward_batches(hook.stage, batch, partial(self._on_batch, hook.stage))

    def _on_batch(self, stage: str | None, batch: Any) -> None:
        if stage == "train" and self._receiver.takes_batches:
            self._receiver.see_batch(self.clock.train_step, batch)
        for source in self._active.listening:
            source.see_batch(batch)

    def _end_optimization(self) -> None:
        assert self._guards is not None
        with plain_math(self.sources.loop.device):
            if self._manual and (due := self._manual.guards_of_the_batch(self.due(_BEFORE_STEP))):
                self.pipeline.submit(self.pipeline.read(_BEFORE_STEP, due), [], self.clock.train_step)
            self._guards.end_batch()

    def _end_batch(self, hook: Hook) -> None:
        for source in self._active.listening:
            source.release()
        for source in self._active.all:
            source.error = None
        loop, is_training = self.sources.loop, hook.stage == "train"
        if is_training and self._manual:
            self._manual.end_batch(self.clock.train_step)
        if self.pipeline and self.clock.is_read(hook):
            is_awaited = is_training and (
                loop.awaits_values(self.table.labels) or (self.table.may_stop and loop.saves_checkpoint())
            )
            self._deliver(wait=is_awaited)
        if is_training and not (self.pipeline or self._receiver.takes_batches):
            step = self.clock.steps_done
            upcoming = [step if x.owed else x.schedule.next_due(step) for x in self.table.in_batch["train"]]
            self._idle = range(step, int(min([*upcoming, sys.maxsize])))

    def flush(self) -> None:
        if self.pipeline:
            self._deliver(wait=True)

    def _deliver(self, wait: bool) -> None:
        try:
            with plain_math(self.sources.loop.device):
                reports = self.pipeline.flush() if wait else self.pipeline.end_step()
                self.pipeline.announce_events(next_update=self.clock.steps_done)
            if self._guards and self._guards.has_failed:
                reports = [_not_skipped(x) if x.step == self.clock.train_step else x for x in reports]
            if reports:
                self._receiver.deliver(reports)
        except Exception as error:
            self._messages.failed("Delivering results", error)


def _not_skipped(report: Report) -> Report:
    return report if report.event is None else replace(report, event=replace(report.event, skipped=False))
