"""The reader of each source."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from monitorkit.devices import CPU
from monitorkit.sources.activations import Activations
from monitorkit.sources.base import Reader
from monitorkit.sources.gradients import Gradients, LossScale
from monitorkit.sources.weights import Weights


class Readers:
    def __init__(self, optimizers: Sequence[Optimizer] = (), scaler: Any = None, device: torch.device = CPU) -> None:
        self.optimizers = optimizers
        self.loss_scale = LossScale(scaler, optimizers, device)
        self.activations = Activations(self.loss_scale)
        self._by_source: dict[str, Reader] = {
            **dict.fromkeys(["param", "buffer"], Weights(optimizers)),
            "grad": Gradients(optimizers, self.loss_scale),
            **dict.fromkeys(["input", "output", "output_grad"], self.activations),
        }

    def __getitem__(self, source: str) -> Reader:
        return self._by_source[source]

    def close(self) -> None:
        self.loss_scale.close()
        self.activations.close()
