"""What each hook sets off in a compiled plan."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from monitorkit.collectors.registry import Collectors
from monitorkit.devices import home_of, plain_math
from monitorkit.distributed.exchange import Exchange
from monitorkit.hooks import HOOKS, STAGES, Hook, hook_name
from monitorkit.incidents.ring import RingTrack
from monitorkit.kernels.choice import choose_backend
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Plan
from monitorkit.rules.guards import Guards
from monitorkit.runtime import state
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.delivery import Delivery
from monitorkit.runtime.dispatcher import Dispatcher
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.outbox import Outbox
from monitorkit.runtime.reporter import Reporter
from monitorkit.runtime.tensor_tracks import make_track
from monitorkit.runtime.track import Track
from monitorkit.sources import timing
from monitorkit.sources.readers import Readers

_BATCH_STARTS = {hook_name(stage, "batch_start") for stage in STAGES}
_BATCH_ENDS = {hook_name(stage, "batch_end") for stage in STAGES}
_EPOCH_ENDS = {hook_name(stage, "epoch_end") for stage in STAGES}


class Engine:
    def __init__(
        self, plan: Plan, readers: Readers, trainer: Trainer, clock: Clock, delivery: Delivery, messages: Messages
    ) -> None:
        self._trainer = trainer
        self._readers = readers
        self._clock = clock
        self._messages = messages
        self._device = home_of(trainer.strategy.root_device)
        self._outbox = Outbox(partial(delivery.deliver, readers), readers.run.stopwatch.waiting)
        self._guards = Guards(plan.jobs, readers.optimizers, plan.buffers, readers.loss_scale)
        self._restored_epoch: int | None = None
        with plain_math(self._device):
            backend = choose_backend(plan.backend, self._device, messages.once)
            readers.prepare(plan.jobs)
            gatherer = Gatherer(plan.jobs, readers, Collectors(self._device, backend), messages)
            exchange = Exchange(readers.topology.rank, self._device)
            self._reporter = Reporter(gatherer, exchange, self._guards, clock, self._outbox, messages, self._device)
            self._tracks = [make_track(job, self._period(job), self._device) for job in plan.jobs]
            self._dispatcher = Dispatcher(
                self._tracks, gatherer, self._guards, clock, self._reporter, messages, self._device
            )
        self._incidents = delivery.incidents
        self._incidents.rings = [track for track in self._tracks if isinstance(track, RingTrack)]
        watch = readers.run.stopwatch
        self._marks: dict[str, Callable[[], None]] = {
            "on_train_start": watch.epoch_starts,  # a resumed epoch has no start of its own
            "on_train_epoch_start": watch.epoch_starts,
            "on_train_batch_start": lambda: watch.batch_starts(clock.train_step),
            "on_train_batch_end": watch.batch_ends,
            "on_validation_start": watch.pause,
            "on_validation_end": watch.resume,
        }
        self._preludes: dict[str, Callable[..., None]] = {
            "on_exception": lambda error: self._dispatcher.salvage(),
            "on_train_batch_start": self._before_batch,
            "on_before_backward": self._before_backward,
            "on_before_optimizer_step": readers.updates.before_step,
            "on_train_batch_end": self._after_batch,
        }
        self._bookkeeping = readers.loss_scale.callbacks()  # all that an idle step has to do
        self._idle = range(0)
        self.on = self._timed if readers.is_timed else self._on

    def _timed(self, hook: Hook, args: Sequence[Any]) -> None:
        watch = self._readers.run.stopwatch
        start, waited = timing.clock(), watch.waited_secs
        if mark := self._marks.get(hook.name):
            mark()
        self._on(hook, args)
        if hook.in_training_batch:
            watch.spent(
                timing.clock() - start, watch.waited_secs - waited, after_batch=hook.name == "on_train_batch_end"
            )

    def _on(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        if name in self._bookkeeping:
            self._bookkeeping[name](*args)
        if hook.in_training_batch and self._clock.train_step in self._idle:
            return
        if prelude := self._preludes.get(name):
            prelude(*args)
        if name in _BATCH_STARTS:
            self._readers.stop_listening()  # a batch that was cut short has no end
            self._dispatcher.listen(hook, args[0])
        elif name in _BATCH_ENDS or hook.clock == "epoch":
            self._readers.stop_listening()

        optimizer = self._readers.optimizers.index(args[0]) if hook.per_optimizer and args else None
        self._dispatcher.run(hook, optimizer, None if hook.clock == "step" else self._periods_ended(hook))
        if name == "on_before_optimizer_step" and optimizer is not None and self._guards.has_open_window:
            with plain_math(self._device):
                self._guards.clip(optimizer)

        if name == "on_train_batch_end":
            self._readers.updates.release()
            if not self._trainer.lightning_module.automatic_optimization:
                self._dispatcher.explain_missed_hooks()

        if hook.clock != "step":
            self._reporter.settle_late()
            self.flush()
            if name == "on_exception" and self._clock.fitting:
                self._incidents.on_exception(self._clock.train_step, args[0])
        elif name in _BATCH_ENDS and self._outbox and self._clock.is_read(hook):
            with self._messages.guarding("Delivering results"):
                self._outbox.end_step()
        if name == "on_train_batch_end" and not (self._outbox or self._reporter.late or self._incidents.saves_batches):
            self._idle = self._dispatcher.idle_from(self._clock.steps_done)

    def flush(self) -> None:
        with self._messages.guarding("Delivering results"):
            self._outbox.flush()

    def _before_batch(self, batch: Any, *_: Any) -> None:
        if self._incidents.saves_batches:
            self._incidents.note_batch(self._clock.train_step, batch)
        # Resuming from an epoch's last batch, Lightning may go on to the next epoch without ending that one.
        if self._restored_epoch not in (None, self._trainer.current_epoch):
            with plain_math(self._device):
                self._reporter.settle(
                    {},
                    [t for t in self._tracks if t.period == "epoch" and t.is_open],
                    self._clock.train_step - 1,
                    alone=False,
                )
        self._restored_epoch = None

    def _before_backward(self, loss: Any) -> None:
        if self._readers.run.awaits_loss and self._trainer.lightning_module.automatic_optimization:
            with plain_math(self._device):
                self._readers.run.note_backward(loss, self._trainer.accumulate_grad_batches)

    def _after_batch(self, outputs: Any, *_: Any) -> None:
        if self._reporter.late:
            self._reporter.settle_late()
        if self._readers.run.awaits_loss:  # manual optimisation, or a step that returned nothing
            self._readers.run.note_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if self._guards.has_open_window and self._clock.is_read(HOOKS["on_train_batch_end"]):
            with plain_math(self._device):
                self._guards.close_window()

    def _period(self, job: Job) -> str:
        """A validation pass within a fit is one report. So is any pass on several ranks, whose batches may differ."""
        is_one_report = job.hook.in_evaluation_batch and (self._clock.fitting or job.exchanged)
        return "epoch" if is_one_report and job.spec.over == "step" else job.spec.over

    def _periods_ended(self, hook: Hook) -> Callable[[Track], bool] | None:
        if hook.name in _EPOCH_ENDS:
            return lambda track: track.period == "epoch" and track.job.hook.stage == hook.stage
        if hook.name in ("on_exception", hook_name(self._clock.main_stage, "end")):
            return lambda track: track.is_open or track.period == "run"
        return None

    def state(self, with_all_ranks: bool) -> dict[str, Any]:
        self._reporter.settle_late()
        self.flush()
        pooled = self._reporter.open_periods(self._tracks) if with_all_ranks else {}
        with plain_math(self._device):
            skipped = self._readers.loss_scale.skipped_steps()
            return {
                "step": self._clock.steps_done,
                "epoch": self._trainer.current_epoch,
                "skipped_steps": 0 if skipped is None else int(skipped),
                "tracks": state.save_tracks(self._tracks, pooled),
            }

    def restore(self, saved: dict[str, Any]) -> None:
        self._restored_epoch = saved["epoch"]
        self._readers.loss_scale.skips_so_far += saved["skipped_steps"]
        state.restore_tracks(self._tracks, saved["tracks"], self._device, self._readers.topology.rank)

    def close(self) -> None:
        self._guards.close()
