"""Carrying out `skip_step` and `clip`, and refusing to go on where they cannot be carried out."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import alike, move
from monitorkit.distributed.topology import local_part
from monitorkit.errors import MonitorError
from monitorkit.plan.job import Job, Plan
from monitorkit.plan.layers import Layer, current
from monitorkit.rules.backups import BufferBackup, holds_nan, local_parts, weights_of
from monitorkit.rules.gate import Gate
from monitorkit.rules.rule import Verdict
from monitorkit.sources.base import Sources
from monitorkit.sources.parameters import gradients_of, held_by


class Guards:
    """The verdicts on the gradients that are being accumulated, and the gates and backups that carry them out.

    Args:
        announce: Runs `on_before_optimizer_step` for a step that the loop does not know of, as a raw optimizer's.

    Attributes:
        stepped: The optimizers that have come to their step in the current batch.
        has_failed: A step that was to be skipped could not be.
    """

    def __init__(
        self, plan: Plan, sources: Sources, backup: BufferBackup, announce: Callable[[Optimizer], None]
    ) -> None:
        self._jobs = [job for job in plan.jobs if job.spec.changes_step]
        self._loop, self._optimizers, self._loss_scale = sources.loop, sources.optimizers, sources.loss_scale
        self._announce = announce
        self._gates = [
            Gate(opt, self._loop.wrappers_of(opt), partial(self._skip, i), partial(self._on_skip, i), bool(self._jobs))
            for i, opt in enumerate(self._optimizers)
        ]
        self._backup = backup
        self._first_step_check = (
            _FirstStepCheck(self._jobs, list(self._loop.model.parameters())) if self._jobs else None
        )
        self.stepped: set[int] = set()
        self.has_failed = False
        self._announced: set[int] = set()
        self._verdicts: dict[Job, list[Verdict]] = {}  # all since the last step that they bound
        self._obeyed: set[Job] = set()
        self._bad_batch: list[Any] = []
        self._is_open = False

    def on_train_batch_start(self, *_: object) -> None:
        self.stepped.clear()
        self._announced.clear()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        index = self._optimizers.index(optimizer)
        self.stepped.add(index)
        self._announced.add(index)
        if self._first_step_check is not None and self._first_step_check.is_passed():
            self._first_step_check = None

    def open_window(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._backup.save()

    def submit(self, job: Job, verdict: Verdict) -> None:
        earlier = [] if job in self._obeyed else self._verdicts.get(job, [])
        self._verdicts[job] = [*earlier, verdict]
        self._obeyed.discard(job)
        self._bad_batch.append(verdict.is_bad_batch)

    def _binding(self, optimizer: int) -> dict[Job, list[Verdict]]:
        """A verdict on one optimizer's parameters binds that optimizer; any other binds them all."""
        return {
            job: verdicts
            for job, verdicts in self._verdicts.items()
            if job.optimizer in (None, optimizer) or job.spec.source_info.layers != "parameter"
        }

    def _skip(self, optimizer: int) -> Tensor | bool:
        if optimizer not in self._announced:
            self._announce(self._optimizers[optimizer])
        self._announced.discard(optimizer)
        binding = self._verdicts if self._loop.steps_together else self._binding(optimizer)
        self._obeyed.update(binding)
        # The scaler's own skips too: on the first step, one would leave fused SGD's momentum uninitialised.
        return _any([verdict.is_bad_batch for verdicts in binding.values() for verdict in verdicts])

    def _on_skip(self, optimizer: int, is_undone: bool) -> None:
        self._loss_scale.note_guard_skip(optimizer)
        if not is_undone:
            problem = "the optimizer had already moved the weights, between two evaluations of its closure"
        elif self._loop.is_manual and holds_nan(weights_of(self._optimizers[optimizer])):
            problem = "the weights held NaN before `optimizer.step()`, so something else had changed them"
        else:
            return
        self.has_failed = True
        raise MonitorError(f"{_names(self._jobs)} could not skip step {self._loop.step()}: {problem}.")

    def end_batch(self) -> None:
        """Buffers are put back only now: under manual optimisation a later backward may still need them."""
        if self._loop.is_accumulating():
            return
        if self._first_step_check is not None:
            self._first_step_check.end_batch(bool(self.stepped))
        # A module that accumulates by hand leaves gradients for the step of a later batch.
        if self._loop.is_manual and not self.stepped and _has_gradients(self._loop.model.parameters()):
            return
        self._backup.restore(_any(self._bad_batch))
        self._verdicts, self._bad_batch, self._is_open = {}, [], False

    def clip(self, optimizer: int) -> None:
        """Scales each gradient by the smallest gain among the rules that watch it."""
        gains = {job: v[-1].gain for job, v in self._binding(optimizer).items() if "clip" in job.spec.actions}
        gains = {job: gain for job, gain in gains.items() if isinstance(gain, Tensor) or gain != 1}
        watchers: dict[Layer, tuple[Job, ...]] = {}
        for job in gains:
            for layer in job.own_read.admitted()[job.groups.index("total")]:
                watchers[layer] = (*watchers.get(layer, ()), job)
        for jobs in set(watchers.values()):
            parameters = current([layer for layer, watching in watchers.items() if watching == jobs])
            found = gradients_of(parameters, held_by(self._optimizers[optimizer]))
            gradients = [local_part(gradient) for gradient in found if gradient is not None]
            for indices in alike(gradients):
                gain = _smallest([gains[job] for job in jobs], gradients[indices[0]].device)
                compat.foreach("mul_", [gradients[i] for i in indices], gain)

    def close(self) -> None:
        for gate in self._gates:
            gate.remove()
        self._backup.close()
        if self._first_step_check is not None:
            self._first_step_check.stop_watching()


class _FirstStepCheck:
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
        if is_seen := _has_gradients(self._parameters):
            self.stop_watching()
        return is_seen

    def end_batch(self, has_stepped: bool) -> None:
        before, self._sums = self._sums, None
        readers = [job for job in self._jobs if job.spec.source_info.is_weight_gradient]
        if before is not None and has_stepped and readers:
            raise MonitorError(
                f"{_names(readers)} cannot guard this run: backward reaches the weights, but every `.grad` is None at "
                "the optimizer's step, as when a strategy keeps the gradients to itself or steps within backward. "
                "Guard the loss or an activation instead, or drop the guard."
            )
        if before is not None and not has_stepped and not all(map(torch.equal, before, self._sums_now())):
            raise MonitorError(
                f"{_names(self._jobs)} cannot guard this run: the weights change without a `step()` of an optimizer "
                "from `configure_optimizers`. Update them through one, or drop the guard."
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


def _has_gradients(parameters: Iterable[Tensor]) -> bool:
    return any(p.grad is not None or getattr(p, "main_grad", None) is not None for p in parameters)


def _names(jobs: Iterable[Job]) -> str:
    return " and ".join(dict.fromkeys(job.spec.name for job in jobs))


def _any(flags: Sequence[Any]) -> Tensor | bool:
    """Some flags may be on the device. The answer is too, unless those on the host settle it."""
    if any(flag for flag in flags if not isinstance(flag, Tensor)):
        return True
    on_device = [flag for flag in flags if isinstance(flag, Tensor)]
    return reduce(torch.logical_or, on_device) if on_device else False


def _smallest(gains: Sequence[Any], device: torch.device) -> Tensor | float:
    on_host = min((float(gain) for gain in gains if not isinstance(gain, Tensor)), default=1.0)
    on_device = [move(gain.float(), device) for gain in gains if isinstance(gain, Tensor)]
    return reduce(torch.minimum, on_device).clamp(max=on_host) if on_device else on_host
