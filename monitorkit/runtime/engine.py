"""What each hook sets off in a compiled plan."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from monitorkit.devices import home_of, plain_math
from monitorkit.hooks import HOOKS, STAGES, Hook, hook_name
from monitorkit.messages import Messages
from monitorkit.plan.job import Plan
from monitorkit.rules.guards import Guards
from monitorkit.runtime import state
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.delivery import Delivery
from monitorkit.runtime.dispatcher import Dispatcher
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.outbox import Outbox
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
        self._outbox = Outbox(partial(delivery.deliver, readers))
        self._guards = Guards(plan.jobs, readers.optimizers, plan.buffers, readers.loss_scale)
        self._restored_epoch: int | None = None
        with plain_math(self._device):
            readers.prepare(plan.jobs)
            gatherer = Gatherer(plan.jobs, readers, messages, self._device)
            self._dispatcher = Dispatcher(plan, gatherer, self._guards, clock, self._outbox, messages, self._device)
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
            "on_train_batch_start": self._before_batch,
            "on_before_backward": self._before_backward,
            "on_after_backward": self._after_backward,
            "on_before_optimizer_step": self._before_step,
            "on_train_batch_end": self._after_batch,
        }

    def on(self, hook: Hook, args: Sequence[Any]) -> None:
        if not self._readers.is_timed:
            self._on(hook, args)
            return
        watch, start = self._readers.run.stopwatch, timing.clock()
        if mark := self._marks.get(hook.name):
            mark()
        self._on(hook, args)
        if hook.stage == "train" and hook.clock == "step":
            watch.own_secs += timing.clock() - start

    def _on(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        if prelude := self._preludes.get(name):
            prelude(*args)
        if name in _BATCH_STARTS:
            self._readers.stop_listening()  # a batch that was cut short has no end
            self._dispatcher.listen(hook, args[0])
        elif name in _BATCH_ENDS or hook.clock == "epoch":
            self._readers.stop_listening()

        optimizer = self._readers.optimizers.index(args[0]) if hook.per_optimizer and args else None
        self._dispatcher.run(hook, optimizer)
        if name == "on_before_optimizer_step" and optimizer is not None and self._guards.has_open_window:
            with plain_math(self._device):
                self._guards.clip(optimizer)

        if hook.clock != "step":
            self._dispatcher.settle_late()
            self._close_periods(hook)
            self.flush()
        elif name in _BATCH_ENDS and self._outbox and self._clock.is_read(hook):
            with self._messages.guarding("Delivering results"):
                self._outbox.end_step()

    def flush(self) -> None:
        with self._messages.guarding("Delivering results"):
            self._outbox.flush()

    def _before_batch(self, *_: Any) -> None:
        # Resuming from an epoch's last batch, Lightning may go on to the next epoch without ending that one.
        if self._restored_epoch not in (None, self._trainer.current_epoch):
            self._dispatcher.close_periods(lambda track: track.period == "epoch", self._clock.train_step - 1)
        self._restored_epoch = None
        self._readers.loss_scale.on_train_batch_start()

    def _before_backward(self, loss: Any) -> None:
        if self._readers.run.awaits_loss and self._trainer.lightning_module.automatic_optimization:
            with plain_math(self._device):
                self._readers.run.note_backward(loss, self._trainer.accumulate_grad_batches)

    def _after_backward(self) -> None:
        self._readers.loss_scale.on_after_backward()

    def _before_step(self, optimizer: Any) -> None:
        index = self._readers.optimizers.index(optimizer)
        self._readers.loss_scale.on_before_optimizer_step(index)
        self._dispatcher.settle_backward(index)

    def _after_batch(self, outputs: Any, *_: Any) -> None:
        if self._dispatcher.has_late:
            self._dispatcher.settle_late()
        self._dispatcher.settle_backward(0 if len(self._readers.optimizers) < 2 else None)
        if self._readers.run.awaits_loss:  # manual optimisation, or a step that returned nothing
            self._readers.run.note_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if self._guards.has_open_window and self._clock.is_read(HOOKS["on_train_batch_end"]):
            with plain_math(self._device):
                self._guards.close_window()
        if not self._trainer.lightning_module.automatic_optimization:
            self._dispatcher.explain_missed_hooks()

    def _close_periods(self, hook: Hook) -> None:
        step = self._clock.train_step
        if hook.name in _EPOCH_ENDS:
            self._dispatcher.close_periods(lambda t: t.period == "epoch" and t.job.hook.stage == hook.stage, step)
        elif hook.name in ("on_exception", hook_name(self._clock.main_stage, "end")):
            self._dispatcher.close_periods(lambda t: True, step)

    def state(self) -> dict[str, Any]:
        self._dispatcher.settle_late()
        self.flush()
        with plain_math(self._device):
            skipped = self._readers.loss_scale.skipped_steps()
            return {
                "step": self._clock.steps_done,
                "epoch": self._trainer.current_epoch,
                "skipped_steps": 0 if skipped is None else int(skipped),
                "tracks": state.save_tracks(self._dispatcher.tracks),
            }

    def restore(self, saved: dict[str, Any]) -> None:
        self._restored_epoch = saved["epoch"]
        self._readers.loss_scale.skips_so_far += saved["skipped_steps"]
        state.restore_tracks(self._dispatcher.tracks, saved["tracks"], self._device)

    def close(self) -> None:
        self._guards.close()
