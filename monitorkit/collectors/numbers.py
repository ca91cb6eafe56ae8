"""The collector of facts that describe the whole run, such as the loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, OnFailure
from monitorkit.devices import move, upload
from monitorkit.plan.job import Read
from monitorkit.sources.base import Number, Reader
from monitorkit.stats.summary import Summary, combine

ByFact = dict[str, Summary]


class Numbers(Collector):
    """A number is the summary of one element, so that over an epoch it pools into its mean."""

    def __init__(self, reads: Sequence[Read], device: torch.device) -> None:
        super().__init__(reads, device)
        self._found: dict[Read, ByFact] = {}

    def fetch(self, reader: Reader, hook: str, on_failure: OnFailure) -> None:
        for read in self.groups:
            numbers = reader.numbers(read, hook)
            self._found[read] = {
                fact: {
                    field: value.expand(len(read.groups)) for field, value in self._summary(numbers.get(fact)).items()
                }
                for fact in read.fields
                if fact != "count"
            }

    def _summary(self, number: Number | None) -> Summary:
        if isinstance(number, Tensor):
            mean = move(number.detach(), self.device).double().reshape(1)
            return {"count": torch.ones_like(mean), "mean": mean}
        count, mean = upload([[number is not None], [number or 0.0]], self.device)
        return {"count": count, "mean": mean}

    def take(self) -> dict[Read, ByFact]:
        found, self._found = self._found, {}
        return found

    @staticmethod
    def pool(earlier: ByFact, later: ByFact) -> ByFact:
        return {fact: combine([earlier[fact], summary]) for fact, summary in later.items()}
