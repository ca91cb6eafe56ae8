"""The collector behind `to: ring`. It pools nothing, since what the recorder must keep is the order of events."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, OnFailure
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.sources.base import Batch
from monitorkit.stats.summary import Summary, concat, rescale

# One count for all collectors puts inputs, outputs and gradients in the order of execution.
_ORDER = itertools.count()


class Event(NamedTuple):
    layer: str
    order: int
    micro_batch: int


class Trace(NamedTuple):
    """A summary row for each event."""

    events: list[Event]
    summary: Summary


class Tracer(Collector):
    """Serves one job."""

    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        (self._read,) = reads
        self._events: list[Event] = []
        self._rows: list[Summary] = []

    def offer_all(self, batch: Batch, on_failure: OnFailure) -> None:
        present = {layer: x for layer, x in zip(self.layers, batch.tensors, strict=True) if x is not None}
        if present:
            self._note(list(present), list(present.values()), batch.factor)

    def offer(self, layer: Layer, tensor: Tensor, factor: Tensor | None = None, *_: object, **__: object) -> None:
        self._note([layer], [tensor], factor)

    def _note(self, layers: list[Layer], tensors: list[Tensor], factor: Tensor | None) -> None:
        rows = self.backend.summarize(tensors, self._read.fields, self.device)
        self._rows.append(rows if factor is None else rescale(rows, factor.to(self.device)))
        self._events += (Event(layer.name, next(_ORDER), self.micro_batch) for layer in layers)

    def take(self) -> dict[Read, Trace]:
        events, rows, self._events, self._rows = self._events, self._rows, [], []
        return {self._read: Trace(events, concat(rows) if rows else {})}

    @staticmethod
    def pool(earlier: Trace, later: Trace) -> Trace:
        raise NotImplementedError("a ring reports per step")
