"""Carrying out `skip_step` and `clip`."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import move
from monitorkit.distributed.topology import local_part
from monitorkit.plan.job import Job
from monitorkit.plan.layers import Layer, current
from monitorkit.rules.buffers import BufferBackup
from monitorkit.rules.gate import Gate
from monitorkit.rules.rule import Verdict
from monitorkit.sources.catalog import SOURCES
from monitorkit.sources.gradients import gradient_of
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.weights import held_by


class Guards:
    """Holds the latest verdicts of the current accumulation window."""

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
        self._spoiled: list[Tensor] = []
        self._window: int | None = None

    def open_window(self, n: int) -> None:
        if n != self._window:
            self._window = n
            self._backup.save()

    def submit(self, job: Job, verdict: Verdict) -> None:
        self._verdicts[job] = verdict
        self._spoiled.append(verdict.spoiled)

    def _binding(self, optimizer: int) -> dict[Job, Verdict]:
        """A verdict on one optimizer's parameters binds that optimizer; any other binds them all."""
        return {
            job: verdict
            for job, verdict in self._verdicts.items()
            if job.optimizer in (None, optimizer) or SOURCES[job.spec.source].layers != "parameter"
        }

    def _skip(self, optimizer: int) -> Tensor | None:
        # The scaler's own skips too: on the first step, one would leave fused SGD's momentum uninitialised.
        flags = [verdict.spoiled for verdict in self._binding(optimizer).values()]
        return reduce(torch.logical_or, flags) if flags else None

    def clip(self, optimizer: int) -> None:
        """Scales each gradient by the smallest gain among the rules that watch it."""
        clipping = {job: v.gain for job, v in self._binding(optimizer).items() if "clip" in job.spec.actions}
        if not clipping:
            return
        watchers: dict[Layer, list[Job]] = {}
        for job in clipping:
            for layer in job.own_read.admitted()[job.groups.index("total")]:
                watchers.setdefault(layer, []).append(job)
        held = held_by(self._optimizers[optimizer])
        batches: dict[tuple[tuple[Job, ...], torch.device], list[Tensor]] = {}
        for jobs, parameter in zip(watchers.values(), current(list(watchers)), strict=True):
            if parameter is not None and id(parameter) in held and (gradient := gradient_of(parameter)) is not None:
                batches.setdefault((tuple(jobs), gradient.device), []).append(local_part(gradient))
        for (watching, device), gradients in batches.items():
            gain = reduce(torch.minimum, (clipping[job] for job in watching))
            compat.foreach_scale(gradients, move(gain.float(), device))

    @property
    def has_open_window(self) -> bool:
        return self._window is not None or bool(self._verdicts)

    def close_window(self) -> None:
        """Buffers are put back only now: under manual optimisation a later backward may still need them."""
        self._backup.restore(reduce(torch.logical_or, self._spoiled) if self._spoiled else None)
        self._verdicts, self._spoiled, self._window = {}, [], None

    def close(self) -> None:
        for gate in self._gates:
            gate.remove()
