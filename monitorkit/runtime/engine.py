"""What each hook sets off in a compiled plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from monitorkit.devices import home_of
from monitorkit.hooks import HOOKS, STAGES, Hook, hook_name
from monitorkit.messages import Messages
from monitorkit.plan.job import Plan
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.delivery import Delivery
from monitorkit.runtime.dispatcher import Dispatcher
from monitorkit.runtime.gatherer import Gatherer
from monitorkit.runtime.outbox import Outbox
from monitorkit.sources.readers import Readers

_EPOCH_ENDS = {hook_name(stage, "epoch_end") for stage in STAGES}
_BATCH_STARTS = {hook_name(stage, "batch_start"): HOOKS[hook_name(stage, "batch_end")] for stage in STAGES}
_BATCH_ENDS = {hook_name(stage, "batch_end") for stage in STAGES}


class Engine:
    """A compiled plan, with all that it takes to run it."""

    def __init__(self, trainer: Trainer, clock: Clock, delivery: Delivery, messages: Messages) -> None:
        self._trainer = trainer
        self._clock = clock
        self._messages = messages
        self._device = home_of(trainer.strategy.root_device)
        self.optimizers = list(trainer.optimizers) if clock.fitting else []
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.readers = Readers(self.optimizers, scaler, trainer.strategy.root_device)
        self._loss_scale = self.readers.loss_scale
        self._outbox = Outbox(partial(delivery.deliver, self.readers))
        self.load(Plan())

    def load(self, plan: Plan) -> None:
        gatherer = Gatherer(plan.jobs, self.readers, self._messages, self._device)
        self._dispatcher = Dispatcher(plan, gatherer, self._clock, self._outbox, self._messages, self._device)

    def on(self, hook: Hook, args: Sequence[Any]) -> None:
        name, dispatcher = hook.name, self._dispatcher
        optimizer = self.optimizers.index(args[0]) if hook.per_optimizer and args else None
        if name == "on_train_batch_start":
            self._loss_scale.on_train_batch_start()
        elif name == "on_after_backward":
            self._loss_scale.on_after_backward()
        elif name == "on_before_optimizer_step" and optimizer is not None:
            self._loss_scale.on_before_optimizer_step(optimizer)
            dispatcher.settle_backward(optimizer)
        elif name == "on_train_batch_end":
            dispatcher.settle_backward(0 if len(self.optimizers) < 2 else None)
            if not self._trainer.lightning_module.automatic_optimization:
                self._explain_missed_hooks()

        if name in _BATCH_ENDS or name in _BATCH_STARTS or hook.clock == "epoch":
            self.readers.activations.stop()
        dispatcher.run(hook, optimizer)
        if name in _BATCH_STARTS:
            dispatcher.listen(_BATCH_STARTS[name], args[0])

        if hook.clock != "step":
            self._close_periods(hook)
            with self._messages.guarding("Delivering results"):
                self._outbox.flush()
        elif name in _BATCH_ENDS and self._outbox and self._clock.is_read(hook):
            with self._messages.guarding("Delivering results"):
                self._outbox.end_step()

    def _close_periods(self, hook: Hook) -> None:
        if hook.name in _EPOCH_ENDS:
            self._dispatcher.close_periods(lambda t: t.period == "epoch" and t.job.hook.stage == hook.stage)
        elif hook.name in ("on_exception", hook_name(self._clock.main_stage, "end")):
            self._dispatcher.close_periods(lambda t: True)

    def _explain_missed_hooks(self) -> None:
        """Under manual optimisation it is the module that decides which hooks a batch reaches."""
        for name in ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"):
            for track in self._dispatcher.due(HOOKS[name]):
                text = (
                    f"Monitor {track.job.label} has no value at step {self._clock.train_step}: the module's manual "
                    f"optimisation did not reach {name} for this optimizer in that batch."
                )
                self._messages.once(text, topic=(track.job, "missed"))

    def close(self) -> None:
        self.readers.close()
