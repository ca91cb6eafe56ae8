"""What all readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer

Number = Tensor | float | Callable[[], float]  # a function, for a number that would have to be waited for


class Batch(NamedTuple):
    """A tensor or `None` for each layer asked for. Their true values are these times `factor`, if there is one."""

    tensors: Sequence[Tensor | None]
    factor: Tensor | None = None


class Reader(ABC):
    _optimizers: Sequence[Optimizer] = ()

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        """The layers' tensors as they are now. A layer has a tensor in at most one of the batches."""
        return iter(())

    def numbers(self, facts: Collection[str], probe: Probe, hook: str) -> dict[str, Number | None]:
        """The values of facts that describe the whole run, by name."""
        return {}

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        """For the plan: a tensor the size of what `read` will give for each layer, or `None` if it gives nothing."""
        return [torch.empty(0)] * len(layers)

    def epsilons(self) -> dict[int, float]:
        """Each parameter's `eps`, by its id, where its optimizer has one."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(p): group["eps"] for group in groups if isinstance(group.get("eps"), float) for p in group["params"]}

    def held_by_optimizers(self) -> set[int] | None:
        """The ids of the tensors that some optimizer updates, or `None` where that does not apply."""
        return None

    @abstractmethod
    def why_empty(self, hook: str) -> str:
        """The likely reason that a reading found nothing."""
