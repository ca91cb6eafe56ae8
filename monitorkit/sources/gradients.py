"""The `grad` source: gradients as they would be without loss scaling, whatever state the scaler has left them in."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch, Reader
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.weights import held_by


def gradient_of(parameter: Tensor) -> Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter.grad if main_grad is None else main_grad


class Gradients(Reader):
    def __init__(self, optimizers: Sequence[Optimizer], loss_scale: LossScale) -> None:
        self._optimizers = optimizers
        self._loss_scale = loss_scale

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        parameters = current(layers)
        for index, ids in self._owners(parameters, probe).items():
            if probe.optimizer is None and index is not None and self._loss_scale.is_stale(index):
                continue
            gradients = [gradient_of(p) if p is not None and id(p) in ids else None for p in parameters]
            if any(gradient is not None for gradient in gradients):
                yield Batch(gradients, self._loss_scale.factor(index, hook))

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        parameters = current(layers)
        read = set().union(*self._owners(parameters, probe).values())
        return [p if p is not None and p.requires_grad and id(p) in read else None for p in parameters]

    def _owners(self, parameters: Sequence[Tensor | None], probe: Probe) -> dict[int | None, set[int]]:
        """The ids of the parameters to read, by optimizer; each is listed once."""
        if probe.optimizer is not None and self._optimizers:
            return {probe.optimizer: held_by(self._optimizers[probe.optimizer])}
        owners: dict[int | None, set[int]] = {}
        left = {id(parameter) for parameter in parameters}
        for index in sorted(range(len(self._optimizers)), key=self._loss_scale.is_stale):
            owners[index] = left & held_by(self._optimizers[index])
            left -= owners[index]
        return owners | {None: left}

    def why_empty(self, hook: str) -> str:
        if hook in ("on_after_backward", "on_before_optimizer_step"):
            return "the selected parameters are frozen, unused or in no optimizer, or the step returned no loss"
        return "there are no gradients before the first backward, after `zero_grad` or after validation"
