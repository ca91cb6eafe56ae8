"""Lightning's own outlets. `self.log` is not among them: it costs a millisecond a key, and many hooks forbid it."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from monitorkit import compat
from monitorkit.sinks.base import Report, chart_rows


class LoggerSink:
    def __init__(self, logger: Logger) -> None:
        self.name = type(logger).__name__
        self._logger = logger

    def write(self, reports: Sequence[Report]) -> None:
        for step, row in chart_rows(reports).items():
            self._logger.log_metrics(row, step=step)


class CallbackMetricsSink:
    """Lets EarlyStopping, ModelCheckpoint and plateau schedulers watch any key."""

    name = "trainer.callback_metrics"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def write(self, reports: Sequence[Report]) -> None:
        for row in chart_rows(reports).values():
            values = torch.tensor(list(row.values()), dtype=torch.float64, device="cpu")
            compat.callback_metrics(self._trainer).update(zip(row, values.unbind(), strict=True))
