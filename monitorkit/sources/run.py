"""The `run` source: facts about the training step itself."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.plan.job import Probe
from monitorkit.sources.base import Number, Reader
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.timing import Stopwatch, peak_memory


class RunFacts(Reader):
    """Notes a due step's facts as they pass: by the end of the batch, the rate and the scale have moved on."""

    def __init__(self, optimizers: Sequence[Optimizer], loss_scale: LossScale, device: torch.device) -> None:
        self._optimizers = optimizers
        self._loss_scale = loss_scale
        self._device = device
        self.stopwatch = Stopwatch(device)
        self._window: int | None = None
        self._noted: dict[str, Number | None] = {}
        self._losses: list[Tensor] = []
        self.awaits_loss = self._wanted_loss = False

    def listen(self, facts: Collection[str], n: int) -> None:
        """Called as each batch of a due step starts."""
        self.awaits_loss = "loss" in facts
        self._wanted_loss |= self.awaits_loss
        if n != self._window:
            self._window, self._losses, self._noted = n, [], {}
            if "lr" in facts and self._optimizers:
                rate = self._optimizers[0].param_groups[0].get("lr")
                self._noted["lr"] = rate.clone() if isinstance(rate, Tensor) else rate
            if "loss_scale" in facts:
                self._noted["loss_scale"] = self._loss_scale.current()

    def note_backward(self, loss: Tensor, accumulation: int) -> None:
        """Takes the loss as Lightning hands it to backward: scaled, and divided by the accumulation factor."""
        scale = self._loss_scale.current()
        self.note_loss(loss.detach().double() * (accumulation if scale is None else accumulation / scale))

    def note_loss(self, loss: Any) -> None:
        self.awaits_loss = False  # LBFGS comes back with the losses of its line search
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach().double().mean())

    def numbers(self, facts: Collection[str], probe: Probe, hook: str) -> dict[str, Number | None]:
        watch = self.stopwatch
        at_hand: dict[str, Callable[[], Number | None]] = {
            "loss": lambda: torch.stack(self._losses).mean() if self._losses else None,
            "skipped_steps": self._loss_scale.skipped_steps,
            "step_secs": lambda: watch.seconds("step_secs"),
            "data_secs": lambda: watch.seconds("data_secs"),
            "epoch_secs": watch.epoch_secs,
            "monitor_share": watch.take_share,
            "peak_memory": lambda: peak_memory(self._device),
        }
        return self._noted | {fact: get() for fact, get in at_hand.items() if fact in facts}

    def why_empty(self, hook: str) -> str:
        needs = []
        if self._wanted_loss:
            needs.append("training_step returned no loss by then (watch what it logs, with `source: metric`)")
        if not self._loss_scale.is_on:
            needs.append("the stat needs a GradScaler")
        return ", or ".join(needs) or "this run has no such fact"
