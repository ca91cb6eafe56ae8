"""One pass over the tensors that several monitors want, however many of them want each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from monitorkit.kernels.summarize import summarize
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch
from monitorkit.stats.segments import Segments
from monitorkit.stats.summary import Summary, combine, concat, empty, rescale


class Sweep:
    """The layout for a set of reads with one probe: a row per layer, with the fields that any of them needs there."""

    def __init__(self, reads: Sequence[Read], device: torch.device) -> None:
        self._device = device
        self._filtered = list(dict.fromkeys(x for read in reads if read.trainable is not None for x in read.layers))
        self._trainable = self._trainable_now()
        groups = {read: read.admitted() for read in reads}
        needs: dict[Layer, frozenset[str]] = {}
        for read in reads:
            for layer in dict.fromkeys(layer for group in groups[read] for layer in group):
                needs[layer] = needs.get(layer, frozenset()).union(read.fields)

        # Layers with the same needs are neighbours, and go to the kernel together.
        by_fields: dict[frozenset[str], list[Layer]] = {}
        for layer, fields in needs.items():
            by_fields.setdefault(fields, []).append(layer)
        self.layers: list[Layer] = []
        self._spans: list[tuple[slice, list[str]]] = []
        for fields, layers in by_fields.items():
            self._spans.append((slice(len(self.layers), len(self.layers) + len(layers)), sorted(fields)))
            self.layers += layers

        row_of = {layer: row for row, layer in enumerate(self.layers)}
        shared: dict[tuple[tuple[Layer, ...], ...], Segments] = {}
        for members in groups.values():
            if members not in shared and any(members):
                shared[members] = Segments([[row_of[layer] for layer in group] for group in members], device)
        self._segments = {read: shared.get(groups[read]) for read in reads}

    def _trainable_now(self) -> list[bool | None]:
        return [None if tensor is None else tensor.requires_grad for tensor in current(self._filtered)]

    @property
    def is_outdated(self) -> bool:
        return self._trainable != self._trainable_now()

    def readers_of(self, layer: Layer) -> list[Read]:
        return [read for read in self._segments if layer in read.layers]

    def run(self, batches: Sequence[Batch], on_failure: Callable[[Layer, Exception], None]) -> dict[Read, Summary]:
        """Each read's summary, with a row per group."""
        tables = [self._table(batch, on_failure) for batch in batches] if self.layers else []
        table = combine(tables) if tables else None
        pooled: dict[tuple[Segments | None, tuple[str, ...], int], Summary] = {}
        out = {}
        for read, segments in self._segments.items():
            key = segments, read.fields, len(read.groups)
            if key not in pooled:
                if table is None or segments is None:
                    pooled[key] = empty(read.fields, (len(read.groups),), self._device)
                else:
                    pooled[key] = segments.pool(table, read.fields)
            out[read] = pooled[key]
        return out

    def _table(self, batch: Batch, on_failure: Callable[[Layer, Exception], None]) -> Summary:
        parts = []
        for span, fields in self._spans:
            try:
                parts.append(summarize(batch.tensors[span], fields, self._device))
            except Exception:
                # One odd tensor must not cost the readings of the others: find it, and leave it out.
                pairs = zip(self.layers[span], batch.tensors[span], strict=True)
                parts += [self._alone(layer, tensor, fields, on_failure) for layer, tensor in pairs]
        table = concat(parts)
        return table if batch.factor is None else rescale(table, batch.factor.to(self._device))

    def _alone(
        self, layer: Layer, tensor: Tensor | None, fields: list[str], on_failure: Callable[[Layer, Exception], None]
    ) -> Summary:
        try:
            return summarize([tensor], fields, self._device)
        except Exception as error:
            on_failure(layer, error)
            return empty(fields, (1,), self._device)
