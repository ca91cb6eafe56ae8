"""The collector for each kind of probe, made when it is first due and kept for the next time."""

import torch

from monitorkit.collectors.base import Collector
from monitorkit.collectors.channels import Channels
from monitorkit.collectors.checksums import Checksums
from monitorkit.collectors.features import Features
from monitorkit.collectors.functions import Functions
from monitorkit.collectors.labels import Labels
from monitorkit.collectors.numbers import Numbers
from monitorkit.collectors.summaries import Summaries
from monitorkit.collectors.trace import Tracer
from monitorkit.collectors.values import ExactValues
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read

KINDS: dict[str, type[Collector]] = {
    "summary": Summaries,
    "values": ExactValues,
    "channels": Channels,
    "numbers": Numbers,
    "labels": Labels,
    "checksums": Checksums,
    "function": Functions,
    "trace": Tracer,
    "features": Features,
}

# Schedules that share no beat make many sets of due reads; the layouts of this many are kept.
_MOST_LAYOUTS = 256


class Collectors:
    def __init__(self, device: torch.device, backend: Backend) -> None:
        self._backend = backend
        self._device = device
        self._cache: dict[tuple[Read, ...], Collector] = {}

    def fresh(self, reads: tuple[Read, ...]) -> Collector:
        return KINDS[reads[0].probe.kind](reads, self._device, self._backend)

    def forget(self, reads: tuple[Read, ...]) -> None:
        self._cache.pop(reads, None)

    def serving(self, reads: tuple[Read, ...]) -> Collector:
        collector = self._cache.pop(reads, None)
        if collector is None or collector.is_outdated:
            collector = self.fresh(reads)
        self._cache[reads] = collector
        if len(self._cache) > _MOST_LAYOUTS:
            del self._cache[next(key for key, old in self._cache.items() if not isinstance(old, Features))]
        return collector
