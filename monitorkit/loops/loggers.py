"""Lightning's loggers as sinks. `self.log` is not used: it costs a millisecond a key, and many hooks forbid it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from monitorkit.loops.trainer import CallbackMetrics, is_a, wandb_sink
from monitorkit.sinks.base import Histogram, Sink


def sinks_of(trainer: Trainer) -> list[Sink]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [CallbackMetrics(trainer), *(wandb_sink(x) if is_a(x, "WandbLogger") else LoggerSink(x) for x in loggers)]


class LoggerSink(Sink):
    """Any logger. Only TensorBoard's gets histograms."""

    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._takes_histograms = is_a(logger, "TensorBoardLogger")

    @property
    def name(self) -> str:
        return type(self._logger).__name__

    def log(self, step: int, values: Mapping[str, float | Histogram]) -> None:
        if numbers := {key: value for key, value in values.items() if isinstance(value, float)}:
            self._logger.log_metrics(numbers, step=step)
        for key, value in values.items() if self._takes_histograms else ():
            if isinstance(value, Histogram):
                _add_histogram(self._logger, key, value, step)


def _add_histogram(logger: Any, key: str, histogram: Histogram, step: int) -> None:
    low, high, counts = histogram
    edges = histogram.edges
    middles = [(a + b) / 2 for a, b in pairwise(edges)]
    total, squares = (sum(n * x**power for n, x in zip(counts, middles, strict=True)) for power in (1, 2))
    logger.experiment.add_histogram_raw(key, low, high, sum(counts), total, squares, edges[1:], counts, step)
