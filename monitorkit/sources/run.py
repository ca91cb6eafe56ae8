"""The `run` source: facts about the training step itself."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.plan.job import Read
from monitorkit.sources.base import Number, Reader
from monitorkit.sources.loss_scale import LossScale


class RunFacts(Reader):
    """Notes a due step's facts as they pass: by the end of the batch, the rate and the scale have moved on."""

    def __init__(self, optimizers: Sequence[Optimizer], loss_scale: LossScale) -> None:
        self._optimizers = optimizers
        self._loss_scale = loss_scale
        self._window: int | None = None
        self._noted: dict[str, Number | None] = {}
        self._losses: list[Tensor] = []
        self.awaits_loss = False

    def listen(self, facts: Collection[str], n: int) -> None:
        """Called as each batch of a due step starts."""
        self.awaits_loss = "loss" in facts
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

    def numbers(self, read: Read, hook: str) -> dict[str, Number | None]:
        facts = dict(self._noted)
        if "loss" in read.fields and self._losses:
            facts["loss"] = torch.stack(self._losses).mean()
        if "skipped_steps" in read.fields:
            facts["skipped_steps"] = self._loss_scale.skipped_steps()
        return facts

    def why_empty(self, hook: str) -> str:
        return (
            "`loss` needs a training_step that returns one (else watch what it logs, with `source: metric`), "
            "and `loss_scale` and `skipped_steps` need a GradScaler"
        )
