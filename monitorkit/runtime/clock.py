"""Where the run is: the `n` that schedules count, and the step that rows carry."""

from lightning.pytorch import Trainer

from monitorkit import compat
from monitorkit.hooks import STAGES, Hook


class Clock:
    """
    Attributes:
        fitting: The Trainer is in `fit`, so validation is logged at the training step.
        main_stage: The stage that the Trainer was called for.
        train_step: The loggers' step, latched when a batch starts since Lightning advances it mid-batch.
        steps_done: The step at which a run that is saved now would go on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.fitting = trainer.state.fn == "fit"
        self.main_stage = "train" if self.fitting else next(stage for stage in STAGES if trainer.state.fn == stage)
        self.train_step = compat.logger_step(trainer)
        self.steps_done = self.train_step
        self._eval_batch = -1

    def advance(self, hook: Hook) -> None:
        if hook.name in ("on_train_batch_start", "on_train_epoch_start", "on_train_start"):
            self.steps_done = self.train_step = compat.logger_step(self._trainer)
        elif hook.name == "on_train_batch_end":
            self.steps_done = self.train_step + self.is_read(hook)
        elif hook.stage != "train" and hook.opens_window:
            self._eval_batch += 1
        elif hook.stage != "train" and hook.name.endswith("epoch_start"):
            self._eval_batch = -1

    @property
    def is_interrupted(self) -> bool:
        return self._trainer.interrupted

    def is_read(self, hook: Hook) -> bool:
        """False in the micro-batches that a hook passes over. An optimizer's step is never one of them."""
        if not hook.in_training_batch or hook.opens_window:
            return True
        return hook.name == "on_before_optimizer_step" or not compat.is_accumulating(self._trainer)

    def n(self, hook: Hook) -> int:
        if hook.clock == "epoch":
            return self._trainer.current_epoch if self.fitting else 0
        return self.train_step if hook.stage == "train" else self._eval_batch

    def step(self, hook: Hook) -> int:
        """The step that Lightning gives `self.log` at this hook."""
        return self._eval_batch if hook.clock == "step" and not self.fitting else self.train_step
