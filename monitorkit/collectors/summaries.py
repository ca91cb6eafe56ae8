"""The main collector: one summary per layer, however many monitors watch it, pooled into each monitor's groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, OnFailure, blanked
from monitorkit.collectors.sketches import Sketches
from monitorkit.devices import move
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.summarize import by_owner
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.sources.base import Batch
from monitorkit.stats.segments import Segments
from monitorkit.stats.summary import Summary, can_rescale, combine, concat, empty, rescale

# A module that is called over and over has its summaries merged after this many calls.
_MOST_PENDING = 1024


class Summaries(Collector):
    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        # Layers with the same needs are neighbours, and go to the kernel together.
        by_fields: dict[tuple[str, ...], list[Layer]] = {}
        unions: dict[tuple[Read, ...], tuple[str, ...]] = {}
        for layer, memberships in self.memberships.items():
            readers = tuple(read for read, _ in memberships)
            if readers not in unions:
                unions[readers] = tuple(sorted({field for read in readers for field in read.fields} - {"sketch"}))
            by_fields.setdefault(unions[readers], []).append(layer)
        self.layers = []
        self._spans: list[tuple[slice, tuple[str, ...]]] = []
        for fields, layers in by_fields.items():
            self._spans.append((slice(len(self.layers), len(self.layers) + len(layers)), fields))
            self.layers += layers
        self._fields = {layer: fields for fields, layers in by_fields.items() for layer in layers}
        self._all_fields = sorted(set().union(*by_fields))
        self._rescalable = all(can_rescale(field) for read in reads for field in read.fields)
        self._row = {layer: row for row, layer in enumerate(self.layers)}

        shared: dict[tuple[tuple[Layer, ...], ...], Segments] = {}
        for groups in self.groups.values():
            if groups not in shared and any(groups):
                shared[groups] = Segments([[self._row[layer] for layer in group] for group in groups], device)
        self._segments = {read: shared.get(groups) for read, groups in self.groups.items()}
        self._sketches = Sketches(self.memberships, device, backend)
        self._table: Summary | None = None
        self._pending: list[tuple[int, Summary]] = []

    def offer_all(self, batch: Batch, on_failure: OnFailure) -> None:
        if not self.layers:
            return
        if self.probe.transform is not None or (batch.factor is not None and not self._rescalable):
            super().offer_all(batch, on_failure)
            return
        try:
            table = concat(
                [self.backend.summarize(batch.tensors[span], fields, self.device) for span, fields in self._spans]
            )
        except Exception:
            super().offer_all(batch, on_failure)  # one by one, to find the tensor at fault
            return
        self._sketches.add(self.layers, batch.tensors)
        self._include(table if batch.factor is None else rescale(table, move(batch.factor, self.device)))

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        if keep is None:
            summary = self.backend.summarize([tensor], self._fields[layer], self.device)
        else:
            summary = self.backend.summarize_channels(tensor[None], 0, self._fields[layer], keep[None])
            summary = {field: move(value, self.device) for field, value in summary.items()}
        if layer in self._sketches:
            self._sketches.add([layer], [blanked(tensor, keep)])
        self._pending.append((self._row[layer], summary))
        if len(self._pending) >= _MOST_PENDING:
            self._merge_pending()

    def _merge_pending(self) -> None:
        pending, self._pending = self._pending, []
        rows = concat([summary for _, summary in pending])
        rows |= empty((field for field in self._all_fields if field not in rows), (len(pending),), self.device)
        layout = by_owner(tuple((row, 1) for row, _ in pending), len(self.layers), self.device)
        self._include(layout.pool(rows, self._all_fields))

    def _include(self, table: Summary) -> None:
        self._table = table if self._table is None else combine([self._table, table])

    def take(self) -> dict[Read, Summary]:
        if self._pending:
            self._merge_pending()
        table, self._table = self._table, None
        pooled: dict[tuple[Segments | None, tuple[str, ...], int], Summary] = {}
        out = {}
        for read, segments in self._segments.items():
            fields = tuple(field for field in read.fields if field != "sketch")
            key = segments, fields, len(read.groups)
            if key not in pooled:
                if table is None or segments is None:
                    pooled[key] = empty(fields, (len(read.groups),), self.device)
                else:
                    pooled[key] = segments.pool(table, fields)
            out[read] = pooled[key] | {"sketch": self._sketches.of(read)} if "sketch" in read.fields else pooled[key]
        self._sketches.clear()
        for read, spoiled in self._take_spoiled().items():
            out[read] = out[read] | {"count": out[read]["count"] + spoiled}
        return out

    @staticmethod
    def pool(earlier: Summary, later: Summary) -> Summary:
        return combine([earlier, later])
