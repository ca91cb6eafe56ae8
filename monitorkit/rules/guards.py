"""Carrying out `skip_step` and `clip`."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import alike, move
from monitorkit.distributed.topology import local_part
from monitorkit.plan.job import Job
from monitorkit.plan.layers import Layer, current
from monitorkit.rules.buffers import BufferBackup
from monitorkit.rules.gate import Gate
from monitorkit.rules.rule import Verdict
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.parameters import gradients_of, held_by


class Guards:
    """The verdicts of the current accumulation window, and the gates and backups that carry them out."""

    def __init__(
        self, jobs: Iterable[Job], optimizers: Sequence[Optimizer], buffers: Sequence[Layer], loss_scale: LossScale
    ) -> None:
        is_guarded = any(job.spec.changes_step for job in jobs)
        self._optimizers = optimizers
        self._gates = [
            Gate(opt, partial(self._skip, i), partial(loss_scale.note_guard_skip, i))
            for i, opt in enumerate(optimizers)
            if is_guarded
        ]
        self._backup = BufferBackup(buffers if is_guarded else ())
        self._verdicts: dict[Job, Verdict] = {}
        self._bad_batch: list[Any] = []
        self._window: int | None = None

    def open_window(self, n: int) -> None:
        if n != self._window:
            self._window = n
            self._backup.save()

    def submit(self, job: Job, verdict: Verdict) -> None:
        self._verdicts[job] = verdict
        self._bad_batch.append(verdict.is_bad_batch)

    def _binding(self, optimizer: int) -> dict[Job, Verdict]:
        """A verdict on one optimizer's parameters binds that optimizer; any other binds them all."""
        return {
            job: verdict
            for job, verdict in self._verdicts.items()
            if job.optimizer in (None, optimizer) or job.spec.source_info.layers != "parameter"
        }

    def _skip(self, optimizer: int) -> Tensor | bool:
        # The scaler's own skips too: on the first step, one would leave fused SGD's momentum uninitialised.
        return _any([verdict.is_bad_batch for verdict in self._binding(optimizer).values()])

    def clip(self, optimizer: int) -> None:
        """Scales each gradient by the smallest gain among the rules that watch it."""
        gains = {job: v.gain for job, v in self._binding(optimizer).items() if "clip" in job.spec.actions}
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

    @property
    def has_open_window(self) -> bool:
        return self._window is not None or bool(self._verdicts)

    def close_window(self) -> None:
        """Buffers are put back only now: under manual optimisation a later backward may still need them."""
        self._backup.restore(_any(self._bad_batch))
        self._verdicts, self._bad_batch, self._window = {}, [], None

    def close(self) -> None:
        for gate in self._gates:
            gate.remove()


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
