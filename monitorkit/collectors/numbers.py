"""The collector of facts that are numbers, such as the loss or an optimizer's epsilon."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, OnFailure
from monitorkit.devices import move, upload
from monitorkit.distributed.topology import Topology
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import current
from monitorkit.sources.base import Number, Reader
from monitorkit.stats.summary import Summary, combine

ByFact = dict[str, Any]  # a summary, or a function that gives one


class Numbers(Collector):
    """A number is the summary of one element, so that over an epoch it pools into its mean."""

    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._found: dict[Read, ByFact] = {}

    def fetch(self, reader: Reader, topology: Topology, hook: str, on_failure: OnFailure) -> None:
        self._note(reader.numbers({fact for read in self.groups for fact in read.fields}, self.probe, hook))
        for read in (read for read in self.groups if "eps" in read.fields):
            by_id = reader.epsilons()
            eps = [max((by_id.get(id(p), 0.0) for p in current(group)), default=0.0) for group in self.groups[read]]
            count, mean = upload([[value > 0 for value in eps], eps], self.device)
            self._found[read]["eps"] = {"count": count, "mean": mean}

    def _note(self, numbers: Mapping[str, Number | None]) -> None:
        for read in self.groups:
            summary = partial(self._summary, len(read.groups))
            found = {fact: numbers.get(fact) for fact in read.fields if fact != "count"}
            self._found[read] = {fact: partial(summary, x) if callable(x) else summary(x) for fact, x in found.items()}

    def _summary(self, groups: int, number: Number | None) -> Summary:
        number = number() if callable(number) else number
        if isinstance(number, Tensor):
            mean = move(number.detach(), self.device).double().reshape(1).expand(groups)
            return {"count": torch.ones_like(mean), "mean": mean}
        count, mean = upload([[number is not None] * groups, [number or 0.0] * groups], self.device)
        return {"count": count, "mean": mean}

    @staticmethod
    def resolved(found: ByFact) -> ByFact:
        """With the numbers that the source gave as functions worked out."""
        return {fact: summary() if callable(summary) else summary for fact, summary in found.items()}

    def take(self) -> dict[Read, ByFact]:
        if not self._found:
            self._note({})
        found, self._found = self._found, {}
        return found

    @staticmethod
    def pool(earlier: ByFact, later: ByFact) -> ByFact:
        return {fact: combine([earlier[fact], summary]) for fact, summary in later.items()}
