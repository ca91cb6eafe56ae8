"""The monitors in Hugging Face's Trainer."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from monitorkit.errors import MonitorError
from monitorkit.loop import Rerun
from monitorkit.loops.attachment import Attachment
from monitorkit.loops.own import OwnLoop
from monitorkit.loops.plain import config_of
from monitorkit.patching import patched
from monitorkit.sinks.plain import active_wandb_run
from monitorkit.sinks.wandb import WandbSink

STATE_FILE = "monitorkit.pt"
_AXIS = "train/global_step"


class TransformersCallback(TrainerCallback):
    """The callback that runs the monitors in Hugging Face's Trainer. It takes `MonitorOrchestrator`'s arguments."""

    def __init__(self, monitors: Mapping[str, Any] | None = None, **options: Any) -> None:
        self._config = config_of(monitors or {}, (), options)
        self._monitor: Attachment | None = None
        self._patches = ExitStack()
        self._losses: list[Tensor] = []

    @classmethod
    def from_preset(
        cls, preset: str | Sequence[str], overrides: str | Sequence[str] = (), **options: Any
    ) -> "TransformersCallback":
        """As `MonitorOrchestrator.from_preset`."""
        callback = cls()
        callback._config = config_of(preset, overrides, options)
        return callback

    @property
    def run_dir(self) -> Path | None:
        return None if self._monitor is None else self._monitor.run_dir

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end(args, state, control)  # after an exception, the Trainer tells no callback
        trainer, checkpoint = _calling_trainer()
        loop, run = _TrainerLoop(trainer), active_wandb_run()
        # The Trainer logs a step under the number of those that it has finished.
        sink = WandbSink(lambda: run, lambda row, step: run.log(row | {_AXIS: step + 1}), "", _AXIS, first_step=1)
        self._monitor = Attachment(self._config, loop, [sink] if run else [], args.output_dir)
        if checkpoint and (file := Path(checkpoint, STATE_FILE)).is_file():
            self._monitor.load_state_dict(torch.load(file, weights_only=True))
        loop.steps_done, loop.epochs_done = state.global_step, int(state.epoch or 0)
        self._losses = []
        watched = partial(self._training_step, self._monitor, loop, trainer.training_step)
        self._patches.enter_context(patched(trainer, "training_step", watched))
        if self._monitor.should_stop:  # a dry run
            self._patches.enter_context(patched(trainer, "get_batch_samples", lambda *args: ([], None)))
            control.should_training_stop = True

    def _training_step(
        self,
        monitor: Attachment,
        loop: "_TrainerLoop",
        step: Callable[..., Tensor],
        model: Any,
        inputs: Any,
        *args: Any,
    ) -> Tensor:
        """No callback's hook has the batch or the loss, or comes between backward and the clipping."""
        try:
            model.train()  # as the step itself does first
            loop.items_in_batch = args[0] if args else None
            monitor.see(inputs)
            self._losses.append(step(model, inputs, *args))
            loss = self._losses[-1]
            if loop.trainer.accelerator.sync_gradients:
                # Each is already its micro-batch's share of the step's loss.
                losses, self._losses = self._losses, []
                monitor.observe(torch.stack(losses).sum() if losses[1:] else loss)
            return loss
        except BaseException as error:
            monitor.close(error)
            raise

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._monitor is not None and self._monitor.should_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor is not None:
            self._monitor.end_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._monitor is not None and args.should_save and folder.is_dir():
            torch.save(self._monitor.state_dict(), folder / STATE_FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._patches.close()
        if self._monitor is not None:
            self._monitor.close()


def _calling_trainer() -> tuple[Any, str | None]:
    """And the checkpoint that it resumes from. A callback is given neither."""
    frame: Any = sys._getframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return trainer, frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise MonitorError("TransformersCallback has to be called by a transformers.Trainer.")


class _TrainerLoop(OwnLoop):
    """One call of a Trainer's `train`."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model_wrapped, [trainer.optimizer], None, None)
        self.trainer = trainer
        self.reruns_loss = True
        self.items_in_batch: Any = None

    def steps_in_run(self) -> float:
        return self.trainer.state.max_steps

    def batches_in_epoch(self) -> float:
        dataset = self.trainer.train_dataset
        return math.ceil(len(dataset) / self.batch_size()) if hasattr(dataset, "__len__") else math.inf

    def batch_size(self) -> int:
        return self.trainer.args.train_batch_size

    def rerun(self) -> Rerun:
        trainer, items = self.trainer, self.items_in_batch

        def forward(batch: Any) -> Any:
            with trainer.compute_loss_context_manager():
                return trainer.compute_loss(self.given, trainer._prepare_inputs(batch), num_items_in_batch=items)

        return Rerun(partial(self.quietly, forward), trainer.accelerator.autocast, self.batches_seen, (trainer,))
