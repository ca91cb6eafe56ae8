"""The `param` and `buffer` sources."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch, Reader


def held_by(optimizer: Optimizer) -> set[int]:
    """The ids of an optimizer's parameters. Fine-tuning adds groups during a run, so this is never cached."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class Weights(Reader):
    """At an optimizer's hooks, reads its parameters. The first optimizer also stands for what none of them holds."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        yield Batch(self.expected(layers, probe))

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        tensors = current(layers)
        if probe.optimizer is None or probe.source == "buffer" or len(self._optimizers) < 2:
            return tensors
        own = held_by(self._optimizers[probe.optimizer])
        if probe.optimizer == 0:
            own |= {id(tensor) for tensor in tensors} - (self.held_by_optimizers() or set())
        return [tensor if id(tensor) in own else None for tensor in tensors]

    def held_by_optimizers(self) -> set[int] | None:
        return set().union(*map(held_by, self._optimizers)) if self._optimizers else None

    def why_empty(self, hook: str) -> str:
        return "the selected tensors are empty, not yet initialised, or left out by `trainable`"
