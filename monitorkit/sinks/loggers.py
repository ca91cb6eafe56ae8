"""Lightning's own outlets. `self.log` is not among them: it costs a millisecond a key, and many hooks forbid it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from monitorkit import compat
from monitorkit.sinks.base import Histogram, Report, chart_rows

# Lightning returns a spawned rank's metrics through a pipe that it reads only once the rank has exited. Too many
# would fill the pipe, and the rank would never exit.
_MOST_RETURNED = 100


class LoggerSink:
    def __init__(self, logger: Logger) -> None:
        self.name = type(logger).__name__
        self._logger = logger

    def write(self, reports: Sequence[Report]) -> None:
        for step, numbers, histograms in chart_rows(reports):
            if numbers:
                self._logger.log_metrics(numbers, step=step)
            if compat.is_a(self._logger, "TensorBoardLogger"):
                for key, histogram in histograms.items():
                    _add_histogram(self._logger, key, histogram, step)


def _add_histogram(logger: Any, key: str, histogram: Histogram, step: int) -> None:
    low, high, counts = histogram
    edges = histogram.edges
    middles = [(a + b) / 2 for a, b in pairwise(edges)]
    total, squares = (sum(n * x**power for n, x in zip(counts, middles, strict=True)) for power in (1, 2))
    logger.experiment.add_histogram_raw(key, low, high, sum(counts), total, squares, edges[1:], counts, step)


class CallbackMetricsSink:
    """Lets EarlyStopping, ModelCheckpoint and plateau schedulers watch any key."""

    name = "trainer.callback_metrics"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._keys: dict[str, float] = {}

    def write(self, reports: Sequence[Report]) -> None:
        for _, row, _ in chart_rows(reports):
            values = torch.tensor(list(row.values()), dtype=torch.float64, device="cpu")
            compat.callback_metrics(self._trainer).update(zip(row, values.unbind(), strict=True))
            self._keys |= row

    def close(self) -> None:
        if compat.is_spawned(self._trainer):
            totals_first = sorted(self._keys, key=lambda key: not key.endswith("/total"))
            for key in totals_first[_MOST_RETURNED:]:
                compat.callback_metrics(self._trainer).pop(key, None)
