"""The dispatch table at work: at each hook, it finds the monitors that are due and runs their program."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from monitorkit import compat
from monitorkit.devices import CPU, plain_math, traits
from monitorkit.engine import checkpoint
from monitorkit.engine.autopsies import Autopsies
from monitorkit.engine.clock import Clock, Schedule
from monitorkit.engine.delivery import Delivery
from monitorkit.engine.manual import ManualSchedule
from monitorkit.engine.monitor import Monitor
from monitorkit.engine.pipeline import Pipeline
from monitorkit.engine.program import Programs
from monitorkit.engine.tensor_monitors import ChannelMonitor, FeatureMonitor, RingMonitor
from monitorkit.hooks import HOOKS, Hook, hook_name
from monitorkit.kernels.choice import choose_backend
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan, Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Workspace
from monitorkit.report import words
from monitorkit.rules.guards import Guards
from monitorkit.sinks.base import Report
from monitorkit.sources import timing
from monitorkit.sources.base import Source, Sources

_AROUND_BACKWARD = ("on_before_zero_grad", "on_before_backward", "on_after_backward")
_BEFORE_STEP = HOOKS["on_before_optimizer_step"]


class Engine:
    """One plan, compiled for one loop. A loop calls `on` at each of its hooks."""

    def __init__(self, plan: Plan, sources: Sources, clock: Clock, delivery: Delivery, messages: Messages) -> None:
        self._loop = sources.loop
        self._sources = sources
        self._clock = clock
        self._delivery = delivery
        self._messages = messages
        self._device = self._loop.device

        self._monitors = [self._monitor_for(job) for job in plan.jobs]
        self._table: dict[str, list[Monitor]] = {}  # by hook
        self._in_batch: dict[str | None, list[Monitor]] = {}  # by stage
        for monitor in self._monitors:
            hook = monitor.job.hook
            self._table.setdefault(hook.name, []).append(monitor)
            if hook.clock == "step":
                self._in_batch.setdefault(hook.stage, []).append(monitor)
        self._job_of = {read: job for job in plan.jobs for read in job.reads.values()}
        self._labels = {job.label for job in plan.jobs}
        self._unchecked = {job for job in plan.jobs if job.spec.source_info.tap and "ring" not in job.spec.to}

        with plain_math(self._device):
            self._backend = choose_backend(plan.backend, self._device, messages.once)
            for read, job in self._job_of.items():
                sources[read.probe.source].prepare(job, read.probe, read.fields, read.wholes)
        self._active = list(dict.fromkeys(sources[read.probe.source] for read in self._job_of))
        self._listening = [source for source in self._active if type(source).listen is not Source.listen]
        needs_batch = any(type(source).see_batch is not Source.see_batch for source in self._listening)
        wants_autopsy = any(monitor.wants_autopsy for monitor in self._monitors)
        delivery.incidents.keeps_batches |= wants_autopsy
        delivery.incidents.why_no_autopsy = plan.why_no_autopsy
        self._takes_batches = needs_batch or delivery.incidents.keeps_batches
        self._listened_hooks = {
            x.hook for read, x in self._job_of.items() if sources[read.probe.source] in self._listening
        }
        self._callbacks = {
            name: [x for x in self._active if name.startswith("on_") and hasattr(x, name)] for name in HOOKS
        }
        self._programs = Programs(sources, Workspace(self._device, self._backend, sources.topology, self._on_failure))
        self._bookkeeping = {name: [call] for name, call in sources.loss_scale.callbacks().items()}  # even when idle
        is_guarded = wants_autopsy or any(job.spec.changes_step for job in plan.jobs)
        is_manual = self._loop.is_manual and bool(self._in_batch.get("train"))
        self._guards = self._install_guards(plan) if is_guarded or is_manual else None
        self._manual = ManualSchedule(self._in_batch["train"], sources.optimizers, messages) if is_manual else None
        self._may_stop = any("stop" in job.spec.actions for job in plan.jobs)
        on_device = {monitor for monitor in self._monitors if self._is_decided_on_device(monitor.job)}
        self._autopsies = None
        if wants_autopsy and self._guards:
            self._autopsies = Autopsies(self._monitors, sources, delivery.incidents, self._guards.backup)
        decide = self._guards.submit if self._guards else lambda job, verdict: None
        self._pipeline = Pipeline(sources, self._programs, decide, on_device, clock, messages)
        delivery.incidents.rings = [monitor for monitor in self._monitors if isinstance(monitor, RingMonitor)]
        self._passed_over = {name for name in _AROUND_BACKWARD if not (name in self._table or self._callbacks[name])}
        self._idle = range(0)
        self._micro_batch = (-1, 0)  # the window, and the index within it
        self._after_backward: dict[Monitor, dict[str, Pending]] = {}
        self._restored_epoch: int | None = None
        self._count_from_launch()
        self._bookkeeping["on_train_start"] = [self._count_from_launch]
        self.on = self._timed if sources.stopwatch.is_on else self._on

    def _count_from_launch(self) -> None:
        for monitor in self._in_batch.get("train", ()):
            monitor.schedule = Schedule.of(monitor.job.spec, self._clock.first_step)

    def _install_guards(self, plan: Plan) -> Guards:
        guards = Guards(plan, self._sources, lambda optimizer: self.on(_BEFORE_STEP, (optimizer,)))
        self._sources.cleanup.callback(guards.close)
        self._sources.cleanup.enter_context(self._loop.watching_optimization(partial(self._end_optimization, guards)))
        for name in ("on_train_batch_start", "on_before_optimizer_step"):
            self._bookkeeping.setdefault(name, []).append(getattr(guards, name))
        return guards

    def _monitor_for(self, job: Job) -> Monitor:
        spec, has_float64 = job.spec, traits(self._device).widest == torch.float64
        # A validation pass within a fit is one report. So is any pass on several ranks, whose batches may differ.
        is_one_report = job.hook.in_evaluation_batch and (self._clock.is_fitting or job.exchanged)
        period = "epoch" if is_one_report and spec.over == "step" else spec.over
        # These are too large to copy as they are, and are first pooled or reduced to their stats where they are.
        is_bulky = any(x.probe.kind in ("values", "channels") or "sketch" in x.fields for x in job.reads.values())
        is_early = spec.kind == "features" or bool(job.exchanged) or self._is_decided_on_device(job)
        kind = {"channels": ChannelMonitor, "features": FeatureMonitor}.get(spec.kind, Monitor)
        kind = RingMonitor if "ring" in spec.to else kind
        monitor = kind(job, period, is_early or (is_bulky and has_float64), self._device if has_float64 else CPU)
        monitor.evidence = self._sources[spec.source].evidence
        return monitor

    def _is_decided_on_device(self, job: Job) -> bool:
        """Only a fused optimizer can obey a verdict that the host has not seen."""
        device = traits(self._device)
        is_possible = device.has_streams and device.widest == torch.float64 and job.own_read.probe.kind != "function"
        is_fused = any(map(compat.takes_found_inf, self._sources.optimizers))
        return job.spec.changes_step and job.spec.kind == "numbers" and is_possible and is_fused

    def _on_failure(self, reads: Sequence[Read], error: Exception, layer: Layer | None) -> None:
        for spec in (self._job_of[read].spec for read in reads):
            self._messages.monitor_failed(spec.name, spec.is_guard, error, layer.name if layer else None)

    def _timed(self, hook: Hook, args: Sequence[Any]) -> None:
        watch = self._sources.stopwatch
        start, waited = timing.clock(), watch.waited_secs
        watch.mark(hook.name, self._clock.train_step)
        self._on(hook, args)
        if hook.in_training_batch:
            watch.spent(timing.clock() - start, watch.waited_secs - waited, after_batch=hook.event == "batch_end")

    def _on(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        for note in self._bookkeeping.get(name, ()):
            note(*args)
        if hook.in_training_batch and self._clock.train_step in self._idle:
            return
        if name in self._passed_over:
            return
        if name == "on_exception":
            self._interrupt(hook, args)
            return
        with plain_math(self._device):
            self._dispatch(hook, args)
        if hook.clock != "step":
            self.flush()
            if self._manual and name == "on_train_end":
                self._manual.end_run()
        elif hook.event == "batch_end":
            self._end_batch(hook)

    def _dispatch(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        for source in self._callbacks[name]:
            _notify(source, name, args)
        if hook.event in ("batch_start", "batch_end") or hook.clock == "epoch":
            for source in self._listening:  # also at a start: a batch that was cut short has no end
                source.stop_listening()
            self._backend.forget()
        if hook.event == "batch_start":
            self._start_batch(hook, args[0])

        optimizer = self._sources.optimizers.index(args[0]) if hook.per_optimizer and args else None
        readings = self._last_backward(hook, optimizer) if self._after_backward else {}
        if due := self._due(hook, optimizer) if name in self._table and self._clock.is_read(hook) else []:
            # Manual optimisation may run several backwards. The last before an optimizer's step is the one to report.
            (self._after_backward if name == "on_after_backward" else readings).update(self._read(hook, due))
        closing = [] if hook.clock == "step" else self._periods_ending(hook)
        if readings or closing:
            self._pipeline.submit(readings, closing, self._clock.train_step, alone=self._loop.is_interrupted())
        if hook is _BEFORE_STEP and optimizer is not None and self._guards:
            if self._autopsies:
                self._autopsies.run(unstepped=self._clock.train_step)
            self._guards.clip(optimizer)

    def _due(self, hook: Hook, optimizer: int | None = None) -> list[Monitor]:
        """The monitors that still want a reading at this hook in this step."""
        monitors = self._table.get(hook.name, [])
        if hook.clock == "once":
            return monitors
        n = self._clock.n(hook)
        due = [x for x in monitors if x.is_due(n) and (optimizer is None or x.job.optimizer == optimizer)]
        if self._manual and self._guards:
            return [monitor for monitor in due if self._manual.admits(monitor, n, self._guards.stepped)]
        return due

    def _read(self, hook: Hook, due: list[Monitor]) -> dict[Monitor, dict[str, Pending]]:
        program = self._programs.get(tuple([monitor.job for monitor in due]))
        readings = dict(zip(due, program.read(hook.name), strict=True))
        for job in (job for job in program.jobs if job in self._unchecked) if self._unchecked else ():
            self._unchecked.remove(job)
            if text := self._sources[job.spec.source].why_silent(job):
                self._messages.once(text)
        return readings

    def _start_batch(self, hook: Hook, batch: Any) -> None:
        n = self._clock.n(hook)
        if hook.stage == "train":
            self._micro_batch = n, self._micro_batch[1] + 1 if self._micro_batch[0] == n else 0
            if self._restored_epoch is not None:
                self._end_restored_epoch()

        due: dict[tuple[Hook, int | None], list[Job]] = {}
        for monitor in self._in_batch.get(hook.stage, ()):
            if monitor.is_due(n):
                job = monitor.job
                if job.hook in self._listened_hooks:
                    due.setdefault((job.hook, job.optimizer), []).append(job)
                if monitor.precedes_step and self._guards and job.spec.rule and n >= job.spec.rule.after:
                    self._guards.open_window()
        for jobs in due.values():
            self._programs.get(tuple(jobs)).listen(hook.stage, n, self._micro_batch[1])
        if self._takes_batches:
            self._loop.forward_batches(hook.stage, batch, partial(self._on_batch, hook.stage))

    def _on_batch(self, stage: str | None, batch: Any) -> None:
        if stage == "train" and self._delivery.incidents.keeps_batches:
            self._delivery.incidents.note_batch(self._clock.train_step, batch, self._sources)
        for source in self._listening:
            source.see_batch(batch)

    def _end_restored_epoch(self) -> None:
        """Resuming from an epoch's last batch, a loop may go on to the next epoch without ending that one."""
        if self._restored_epoch != self._loop.epoch():
            ended = [monitor for monitor in self._monitors if monitor.period == "epoch" and monitor.is_open]
            self._pipeline.submit({}, ended, self._clock.train_step - 1)
        self._restored_epoch = None

    def _end_batch(self, hook: Hook) -> None:
        for source in self._listening:
            source.release()
        for source in self._active:
            source.error = None
        is_training = hook.stage == "train"
        if is_training and self._manual and self._guards:
            self._manual.end_batch(self._clock.train_step, self._guards.stepped)
        if self._pipeline and self._clock.is_read(hook):
            loop = self._loop
            is_awaited = is_training and (
                loop.awaits_values(self._labels) or (self._may_stop and loop.saves_checkpoint())
            )
            self._deliver(self._pipeline.flush if is_awaited else self._pipeline.end_step)
        if is_training and not (self._pipeline or self._delivery.incidents.keeps_batches):
            step = self._clock.steps_done
            upcoming = [step if x.owed else x.schedule.next_due(step) for x in self._in_batch.get("train", ())]
            self._idle = range(step, int(min([*upcoming, sys.maxsize])))

    def _last_backward(self, hook: Hook, optimizer: int | None) -> dict[Monitor, dict[str, Pending]]:
        """The readings of `on_after_backward` that have become final. Those that no step followed are dropped."""
        held = self._after_backward
        if hook.name == "on_before_optimizer_step":
            return {monitor: held.pop(monitor) for monitor in list(held) if monitor.job.optimizer == optimizer}
        if hook.name != "on_train_batch_end":
            return {}
        self._after_backward = {}
        return held if all(not monitor.job.optimizer for monitor in self._monitors) else {}

    def _periods_ending(self, hook: Hook) -> list[Monitor]:
        if hook.event == "epoch_end":
            return [x for x in self._monitors if x.period == "epoch" and x.job.hook.stage == hook.stage]
        if hook.name in ("on_exception", hook_name(self._loop.stage, "end")):
            return [x for x in self._monitors if x.is_open or x.period == "run"]
        return []

    def _end_optimization(self, guards: Guards) -> None:
        with plain_math(self._device):
            # These guard the batch's data, whose gradients a module that accumulates by hand applies later.
            due = self._due(_BEFORE_STEP) if self._manual and not guards.stepped else []
            if due := [x for x in due if x.changes_step and x.job.spec.source_info.is_per_sample]:
                self._pipeline.submit(self._read(_BEFORE_STEP, due), [], self._clock.train_step)
            guards.end_batch()

    def _interrupt(self, hook: Hook, args: Sequence[Any]) -> None:
        """Reports the open periods as far as they got, and leaves them open for a checkpoint that may follow."""
        self.flush()
        with plain_math(self._device):
            states = checkpoint.save([x for x in self._monitors if x.is_open and not x.job.exchanged], {})
            self._record_step_cut_short()
            self._delivery.tell("note_interruption")
            self._dispatch(hook, args)
            self.flush()
            checkpoint.load(self._monitors, states, self._sources.topology.rank)
        if self._clock.is_fitting:
            self._delivery.incidents.on_exception(self._clock.train_step, args[0])

    def _record_step_cut_short(self) -> None:
        """Puts what has been seen of the step that an exception ended into the rings. Its gradients are partial."""
        for hook in (hook for hook in HOOKS.values() if hook.in_training_batch):
            due = self._due(hook)
            rings = [x for x in due if isinstance(x, RingMonitor) and not x.job.spec.source_info.is_weight_gradient]
            with suppress(Exception):  # the device itself may be what failed
                pending: dict[Read, Pending] = {}
                for reducer in self._programs.get(tuple(monitor.job for monitor in due)).reducers if rings else ():
                    if any(ring.job.own_read in reducer.reads for ring in rings):
                        pending |= reducer.read(hook.name)
                for ring in rings:
                    ring.record(pending[ring.job.own_read], ring.tick(self._clock))

    def _deliver(self, get_reports: Callable[[], Any]) -> None:
        try:
            with plain_math(self._device):
                reports = get_reports()
                if self._autopsies and not self._loop.is_interrupted():
                    self._autopsies.run(unstepped=self._clock.steps_done)
            if self._guards and self._guards.has_failed:
                reports = [_not_skipped(x) if x.step == self._clock.train_step else x for x in reports]
            if reports:
                self._delivery.deliver(reports, self._sources, self._clock.steps_done - 1)
        except Exception as error:
            self._messages.failed("Delivering results", error)

    def flush(self) -> None:
        if self._pipeline:
            self._deliver(self._pipeline.flush)

    def state_dict(self, with_all_ranks: bool, is_stored: bool = True) -> dict[str, Any]:
        self.flush()
        with plain_math(self._device):
            all_ranks = self._pipeline.open_periods(self._monitors) if with_all_ranks else {}
            skipped = self._sources.loss_scale.skipped_steps()
            return {
                "step": self._clock.steps_done,
                "epoch": self._loop.epoch(),
                "skipped_steps": 0 if skipped is None else int(skipped),
                "tracks": checkpoint.save(self._monitors, all_ranks),
                "sources": {x.state_key: state for x in self._active if (state := x.state_dict(is_stored))},
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored_epoch = state["epoch"]
        self._sources.loss_scale.skips_so_far += state["skipped_steps"]
        for source in self._active:
            source.load_state_dict(state.get("sources", {}).get(source.state_key, {}))
        checkpoint.load(self._monitors, state["tracks"], self._sources.topology.rank)


def _not_skipped(report: Report) -> Report:
    if (firing := report.firing) is None:
        return report
    return replace(report, firing=replace(firing, skipped=False, text=firing.text.replace(words.SKIPPED, "")))


def _notify(source: Source, hook: str, args: Sequence[Any]) -> None:
    """A source that fails here lets go of what it took, and its error waits for the monitors that read it."""
    try:
        if source.error is None:
            getattr(source, hook)(*args)
    except Exception as error:
        source.release()
        source.error = error.with_traceback(None)
