"""The `grad` source: gradients as they would be without loss scaling, whatever state the scaler has left them in."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch
from monitorkit.sources.weights import held_by


def gradient_of(parameter: Tensor) -> Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    if main_grad is not None:
        return main_grad
    return parameter.grad if parameter.is_leaf else None


class LossScale:
    """Follows, with no tensor op, which optimizers' gradients still carry a GradScaler's scale."""

    def __init__(self, scaler: Any, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._optimizers = optimizers
        self._device = device
        # For each optimizer that has stepped since its last backward: the scale and overflow flag of a fused step.
        self._stepped: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        self._stepped_in_batch: set[int] = set()
        self._handles = [opt.register_step_pre_hook(self._on_fused_step) for opt in optimizers if self._scaler]

    def on_train_batch_start(self) -> None:
        self._stepped_in_batch.clear()

    def on_after_backward(self) -> None:
        # With several optimizers, a backward after one's step is taken to be for the others.
        keep = self._stepped_in_batch if len(self._optimizers) > 1 else ()
        self._stepped = {index: self._stepped[index] for index in keep}

    def on_before_optimizer_step(self, index: int) -> None:
        self._stepped[index] = (None, None)
        self._stepped_in_batch.add(index)

    def _on_fused_step(self, optimizer: Optimizer, *_: object) -> None:
        # The scaler lends these two to a fused optimizer for the length of its step.
        lent = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        self._stepped[list(self._optimizers).index(optimizer)] = lent

    def is_stale(self, index: int) -> bool:
        """Whether this optimizer sat the batch out while another one stepped."""
        return bool(self._stepped_in_batch) and index not in self._stepped_in_batch

    def current(self) -> Tensor | None:
        if self._scaler is None:
            return None
        return self._scaler.scale(torch.ones((), device=self._device)).double()

    def factor(self, index: int | None, hook: str) -> Tensor | None:
        """What to multiply an optimizer's gradients by, or those of no optimizer, to remove the scale."""
        if self._scaler is None:
            return None
        if index is not None and index in self._stepped and hook != "on_before_optimizer_step":
            scale, overflowed = self._stepped[index]
            if scale is None or overflowed is None:
                return None
            # A fused step unscales the gradients in place, unless it is skipped.
            return torch.where(overflowed > 0, 1 / scale.double(), 1.0)
        if index is not None and compat.is_unscaled(self._scaler, self._optimizers[index]):
            return None
        scale = self.current()
        return None if scale is None else 1 / scale

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


class Gradients:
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
