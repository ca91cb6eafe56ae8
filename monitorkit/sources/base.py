"""What all readers have in common."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer


class Batch(NamedTuple):
    """A tensor or `None` for each layer asked for. Their true values are these times `factor`, if there is one."""

    tensors: Sequence[Tensor | None]
    factor: Tensor | None = None


class Reader(Protocol):
    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        """The layers' tensors as they are now. A layer has a tensor in at most one of the batches."""

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        """For the plan: a tensor the size of what `read` will give for each layer, or `None` if it gives nothing."""

    def why_empty(self, hook: str) -> str:
        """The likely reason that a reading found nothing."""
