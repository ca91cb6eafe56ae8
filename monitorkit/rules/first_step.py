"""Refusing to go on where a guard would protect nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from monitorkit.errors import MonitorError
from monitorkit.plan.job import Job
from monitorkit.rules.backups import local_parts


class FirstStepCheck:
    """Until the guards have seen one step with its gradients, a check that training does not go on behind them.

    A batch without such a step may be sound: it accumulates, or its loss is a stand-in. So the next ones are watched
    for a backward pass that reaches the weights, and for what then becomes of the gradients and the weights.
    """

    def __init__(self, jobs: Sequence[Job], parameters: list[Tensor]) -> None:
        self._jobs = jobs
        self._parameters = parameters
        self._handles: list[Any] = []
        self._sums: list[Tensor] | None = None  # of the weights, as backward first reached one

    def is_passed(self) -> bool:
        if is_seen := has_gradients(self._parameters):
            self.stop_watching()
        return is_seen

    def end_batch(self, has_stepped: bool) -> None:
        before, self._sums = self._sums, None
        readers = [job for job in self._jobs if job.spec.source_info.is_weight_gradient]
        if before is not None and has_stepped and readers:
            raise MonitorError(
                f"{names_of(readers)} cannot guard this run: backward reaches the weights, but every `.grad` is None "
                "at the optimizer's step, as when a strategy keeps the gradients to itself or steps within backward. "
                "Guard the loss or an activation instead, or drop the guard."
            )
        if before is not None and not has_stepped and not all(map(torch.equal, before, self._sums_now())):
            raise MonitorError(
                f"{names_of(self._jobs)} cannot guard this run: the weights change without a `step()` of an optimizer "
                "that it can see. Update them through one, or drop the guard."
            )
        if not self._handles:
            trainable = (p for p in self._parameters if p.requires_grad and not is_lazy(p))
            self._handles = [parameter.register_hook(self._on_gradient) for parameter in trainable]

    def _on_gradient(self, _: Tensor) -> None:
        if self._sums is None:
            self._sums = self._sums_now()

    def _sums_now(self) -> list[Tensor]:
        return [x.abs().sum().nan_to_num() for x in local_parts(p for p in self._parameters if p.requires_grad)]

    def stop_watching(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def has_gradients(parameters: Iterable[Tensor]) -> bool:
    return any(p.grad is not None or getattr(p, "main_grad", None) is not None for p in parameters)


def names_of(jobs: Iterable[Job]) -> str:
    return " and ".join(dict.fromkeys(job.spec.name for job in jobs))
