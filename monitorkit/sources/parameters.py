"""The `param`, `buffer` and `grad` sources."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from monitorkit.devices import upload
from monitorkit.distributed.zero import loss_scale_of
from monitorkit.optimizers import held_by
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Source, Sources, Tensors


def gradients_of(parameters: Sequence[Tensor | None], among: set[int]) -> list[Tensor | None]:
    """The gradient of each parameter whose id is `among` these. Megatron and its heirs keep it in `main_grad`."""
    held: list[Any] = [p if id(p) in among else None for p in parameters]
    return [p if p is None else p.grad if (main := getattr(p, "main_grad", None)) is None else main for p in held]


class Weights(Source):
    """Parameters and buffers. At an optimizer's hooks it gives its own, and for the first those that none holds."""

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        yield Tensors(self.expected(layers, probe))

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        tensors = current(layers)
        if probe.optimizer is None or probe.source == "buffer" or len(self.optimizers) < 2:
            return tensors
        own = held_by(self.optimizers[probe.optimizer])
        if probe.optimizer == 0:
            own |= {id(tensor) for tensor in tensors} - held_by(*self.optimizers)
        return [tensor if id(tensor) in own else None for tensor in tensors]

    def why_empty(self, hook: str) -> str:
        return "the selected tensors are empty, not yet initialised, or left out by `trainable`"


class Gradients(Source):
    """Gradients as they would be without loss scaling, whatever state a scaler has left them in."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._unheld: dict[Layer, Tensor] = {}  # the parameters that no optimizer holds

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        if probe.optimizer == 0 and self.optimizers and not self.context.topology.zero:
            held = held_by(*self.optimizers)
            for layer, parameter in zip(layers, current(layers), strict=True):
                if parameter is not None and id(parameter) not in held:
                    self._unheld[layer] = parameter

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        if shards := self.context.topology.zero:
            scale = loss_scale_of(self.optimizers[0])
            factor = None if scale == 1 else upload(1 / scale, self.context.loop.device, torch.float32)
            yield Tensors([shards[layer].gradient() if layer in shards else None for layer in layers], factor)
            return
        parameters, loss_scale = current(layers), self.context.loss_scale
        self.absent.update(layer for layer, parameter in self._unheld.items() if parameter.grad is not None)
        for index, ids in self._owners(parameters, probe).items():
            if probe.optimizer is None and index is not None and loss_scale.is_stale(index):
                continue
            gradients = gradients_of(parameters, ids)
            if probe.kind == "labels":
                gradients = list(map(self._or_stand_in, layers, gradients))
            if any(gradient is not None for gradient in gradients):
                yield Tensors(gradients, loss_scale.factor(index, hook) if loss_scale.is_on else None)

    def _or_stand_in(self, layer: Layer, gradient: Tensor | None) -> Tensor | None:
        """The parameter has the form of a gradient of which FSDP has given this rank no element."""
        is_elsewhere = gradient is None and self.context.topology.has_gradient(layer)
        return layer.pinned if is_elsewhere and layer.pinned is not None and layer.pinned.requires_grad else gradient

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        if shards := self.context.topology.zero:
            return [x.tensor if x in shards and shards[x].numel and shards[x].has_gradient() else None for x in layers]
        parameters = current(layers)
        read = set().union(*self._owners(parameters, probe).values())
        return [p if p is not None and p.requires_grad and id(p) in read else None for p in parameters]

    def _owners(self, parameters: Sequence[Tensor | None], probe: Probe) -> dict[int | None, set[int]]:
        """The ids of the parameters to read, by optimizer; each is listed once."""
        if probe.optimizer is not None and self.optimizers:
            return {probe.optimizer: held_by(self.optimizers[probe.optimizer])}
        owners: dict[int | None, set[int]] = {}
        left = {id(parameter) for parameter in parameters}
        for index in sorted(range(len(self.optimizers)), key=self.context.loss_scale.is_stale):
            owners[index] = left & held_by(self.optimizers[index])
            left -= owners[index]
        return owners | {None: left}

    def left_out(self, job: Job) -> tuple[list[Layer], str]:
        layers = [] if job.optimizer is None else super().left_out(job)[0]
        return layers, "no optimizer holds them, though they get gradients"

    def why_empty(self, hook: str) -> str:
        if hook in ("on_after_backward", "on_before_optimizer_step"):
            return "the selected parameters are frozen, unused or in no optimizer, or the step returned no loss"
        return "there are no gradients before the first backward, after `zero_grad` or after validation"
