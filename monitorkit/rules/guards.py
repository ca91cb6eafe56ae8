"""Carrying out `skip_step` and `clip`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import alike, move
from monitorkit.distributed.topology import local_part
from monitorkit.errors import MonitorError
from monitorkit.events import Event
from monitorkit.optimizers import held_by
from monitorkit.plan.job import Job, Plan
from monitorkit.plan.layers import Layer, current
from monitorkit.rules.backups import BufferBackup, holds_nan, weights_of
from monitorkit.rules.first_step import FirstStepCheck, has_gradients, names_of
from monitorkit.rules.rule import Verdict
from monitorkit.sources.base import Sources
from monitorkit.sources.parameters import gradients_of


class _Ruling(NamedTuple):
    step: int
    verdict: Verdict


class Guards:
    """The verdicts on the gradients that are being accumulated, and the record of which steps obeyed them.

    Args:
        announce: Runs `on_before_optimizer_step` for a step that the loop does not know of, as a raw optimizer's.

    Attributes:
        stepped: The optimizers whose step has been announced in the current batch.
        passed: Those that have asked for their verdict in it.
        partners: Those that step on the current backward, so that a verdict on one binds all.
    """

    def __init__(
        self, plan: Plan, sources: Sources, backup: BufferBackup, announce: Callable[[Optimizer], None]
    ) -> None:
        self._jobs = [job for job in plan.jobs if job.spec.changes_step]
        self._loop, self._optimizers, self._loss_scale = sources.loop, sources.optimizers, sources.loss_scale
        self._announce = announce
        self._backup = backup
        self._first_step_check = FirstStepCheck(self._jobs, list(self._loop.model.parameters())) if self._jobs else None
        self.stepped: set[int] = set()
        self.passed: set[int] = set()
        self.partners: Sequence[int] = ()
        self._announced: set[int] = set()
        self._rulings: dict[Job, list[_Ruling]] = {}  # all since the last step that they bound
        self._obeyed: set[Job] = set()
        self._obeyed_by: dict[tuple[int, str], set[int]] = {}  # the optimizers, by a ruling's step and label
        self._bad_batch: list[Any] = []
        self._is_open = False

    def take_over(self, earlier: "Guards") -> None:
        """From those of a plan that was replaced within a step."""
        self.stepped.update(earlier.stepped)
        self.passed, self._is_open, self._bad_batch = earlier.passed, earlier._is_open, earlier._bad_batch
        self._rulings, self._obeyed, self._obeyed_by = earlier._rulings, earlier._obeyed, earlier._obeyed_by
        self._backup.take_over(earlier._backup)

    def start_batch(self) -> None:
        self.stepped.clear()
        self.passed.clear()
        self._announced.clear()
        if self._rulings and not self._is_open:  # on a step between two batches
            self._rulings, self._bad_batch = {}, []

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

    def submit(self, job: Job, step: int, verdict: Verdict) -> None:
        earlier = [] if job in self._obeyed else self._rulings.get(job, [])
        self._rulings[job] = [*earlier, _Ruling(step, verdict)]
        self._obeyed.discard(job)
        self._bad_batch.append(verdict.is_bad_batch)

    def end_turn(self) -> None:
        """A verdict on gradients that has been obeyed does not bind the steps on a later backward."""
        self.partners = []
        for job in [job for job in self._obeyed if job.spec.source_info.layers == "parameter"]:
            self._rulings.pop(job, None)

    def _binding(self, optimizer: int) -> dict[Job, list[_Ruling]]:
        """A verdict on one optimizer's parameters binds it and its partners; any other binds them all."""
        bound = (None, *self.partners) if optimizer in self.partners else (None, optimizer)
        return {
            job: rulings
            for job, rulings in self._rulings.items()
            if job.optimizer in bound or job.spec.source_info.layers != "parameter"
        }

    def announce(self, optimizer: Optimizer) -> None:
        if self._optimizers.index(optimizer) not in self._announced:
            self._announce(optimizer)

    def verdict(self, optimizer: Optimizer) -> Tensor | bool:
        """Whether the step that this optimizer is taking has to be left. It will be, so that goes on record."""
        self.announce(optimizer)
        index = self._optimizers.index(optimizer)
        self._announced.discard(index)
        self.passed.add(index)
        return self._obey(index)

    def _obey(self, optimizer: int) -> Tensor | bool:
        flags = []
        for job, rulings in self._binding(optimizer).items():
            self._obeyed.add(job)
            for step, verdict in rulings:
                # The scaler's own skips too: on the first step, one would leave fused SGD's momentum uninitialised.
                flags.append(verdict.is_bad_batch)
                if _may_hold(verdict.skips):
                    self._obeyed_by.setdefault((step, job.label), set()).add(optimizer)
        return _any(flags)

    def note_skip(self, optimizer: Optimizer, is_undone: bool) -> None:
        self._loss_scale.note_guard_skip(self._optimizers.index(optimizer))
        is_on_trust = self._loop.is_manual or optimizer not in self._loop.declared_optimizers()
        if not is_undone:
            problem = "the optimizer had already moved the weights, between two evaluations of its closure"
        elif is_on_trust and holds_nan(weights_of(optimizer)):
            problem = "the weights held NaN before `optimizer.step()`, so something else had changed them"
        else:
            return
        self._obeyed_by.clear()
        raise MonitorError(f"{names_of(self._jobs)} could not skip step {self._loop.step()}: {problem}.")

    def end_batch(self) -> None:
        """Buffers are put back only now: under manual optimisation a later backward may still need them."""
        if self._loop.is_accumulating():
            return
        if self._first_step_check is not None:
            self._first_step_check.end_batch(bool(self.stepped))
        # A module that accumulates by hand leaves gradients for the step of a later batch.
        if self._loop.is_manual and not self.stepped and has_gradients(self._loop.model.parameters()):
            return
        if self._loss_scale.is_on:
            for optimizer in self._announced:  # the scaler has withheld its step
                self._obey(optimizer)
        self._backup.restore(_any(self._bad_batch))
        self._rulings, self._bad_batch, self._is_open = {}, [], False

    def awaits_step(self) -> bool:
        """Whether a verdict of an earlier batch may yet skip a step."""
        return any(_may_hold(ruling.verdict.skips) for rulings in self._rulings.values() for ruling in rulings)

    def as_carried_out(self, event: Event) -> Event:
        """A rule's event tells what it decided. This says which optimizers' steps were really withheld."""
        if not (event.skipped and event.is_firing):
            return event
        withheld = self._obeyed_by.get((event.step, event.monitor), set())
        if not withheld or len(withheld) >= len(self._optimizers):
            return replace(event, skipped=bool(withheld))
        return replace(event, optimizers=tuple(map(self._optimizers.title, sorted(withheld))))

    def forget_before(self, step: int) -> None:
        for key in [key for key in self._obeyed_by if key[0] < step]:
            del self._obeyed_by[key]

    def clip(self, optimizer: int) -> None:
        """Scales each gradient by the smallest gain among the rules that watch it."""
        binding = self._binding(optimizer)
        gains = {job: rulings[-1].verdict.gain for job, rulings in binding.items() if "clip" in job.spec.actions}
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
        self._backup.close()
        if self._first_step_check is not None:
            self._first_step_check.stop_watching()


def _may_hold(flag: Any) -> bool:
    return isinstance(flag, Tensor) or bool(flag)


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
