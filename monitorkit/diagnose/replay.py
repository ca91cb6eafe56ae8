"""A micro-batch, kept with all that it takes to run it again."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monitorkit.diagnose.batches import size_of
from monitorkit.diagnose.fingerprint import Change, Fingerprint
from monitorkit.diagnose.objects import Barred, Unrepeatable
from monitorkit.diagnose.sandbox import Generators, WriteGuard, sandbox
from monitorkit.diagnose.shelf import Kept, Shelf
from monitorkit.diagnose.twin import Twin
from monitorkit.distributed.lending import Loans
from monitorkit.errors import abridge
from monitorkit.loop import OPERANDS, Loop, Rerun
from monitorkit.messages import log
from monitorkit.optimizers import leaves_of
from monitorkit.sources.base import Sources
from monitorkit.sources.picking import tensors_in

_OWN_TO_MODULES = frozenset(vars(nn.Module()))
_LARGEST_KEPT = 1 << 20  # elements of a tensor that is an attribute, such as a recurrent state
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Double(NamedTuple):
    """The copy of a model, and the micro-batch's passes on it."""

    model: nn.Module
    forward: Callable[[Any], Any]
    backward: Callable[[Tensor], None]
    original_of: Callable[[Tensor], Tensor]


@dataclass
class Replay:
    """One micro-batch's forward, which can be run any number of times and leaves no trace.

    Attributes:
        kept, generators, modes: The batch, the generators and each module's `training`, as they were when it began.
        attributes: By a module's id, the other attributes that it then had.
        values: Gives other values than those of now, by the ids of the model's tensors.
        quietly: The context in which the model has none of the monitors' hooks.
        keeps_effects: What the step's function refers to besides the model is not copied.
        loans: The way to whole weights, if they are sharded.
    """

    loop: Loop
    kept: Kept
    generators: Generators
    modes: Sequence[tuple[nn.Module, bool]]
    rerun: Rerun
    epoch: int | None = None
    attributes: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    values: Callable[[], Mapping[int, Tensor]] = dict
    quietly: Callable[[], AbstractContextManager[Any]] = nullcontext
    keeps_effects: bool = False
    loans: Loans | None = None
    _is_checked: bool = False
    _operands: Kept | None = None

    @classmethod
    def of(cls, batch: Any, sources: Sources, modules: Sequence[nn.Module], shelf: Shelf | None = None) -> "Replay":
        """Of the micro-batch that is starting."""
        loop, modes = sources.loop, [(module, module.training) for module in modules]
        rerun = Rerun(lambda subject, batch: None) if sources.why_no_rerun(together=True) else loop.rerun()
        replay = cls(loop, Kept(batch, shelf), Generators.now(loop.device), modes, rerun, loop.epoch())
        replay.attributes = {id(x): _attributes_now(x) for x in modules if not type(x).__module__.startswith("torch.")}
        replay.quietly = sources.paused
        return replay

    def batch(self) -> Any:
        """A copy, which a step may change as it likes."""
        if self.rerun.operands is None:
            return self.kept.take()
        return self.kept.take() | {OPERANDS: (self._operands or Kept(self.rerun.operands)).take()}

    def shelve_operands(self, shelf: Shelf) -> None:
        if self.rerun.operands:
            self._operands = Kept(self.rerun.operands, shelf)
            self.rerun.operands.clear()

    @property
    def size(self) -> int | None:
        return size_of(self.kept.outline, self.loop.batch_size())

    @contextmanager
    def sandbox(self, guard: WriteGuard, values: Mapping[int, Tensor] | None = None) -> Iterator[Double]:
        """The double is to be run under the guard, and is gone afterwards."""
        if self.loop.replay_trace:
            raise Unrepeatable(self.loop.replay_trace)
        with sandbox(self.generators.device):
            with torch.no_grad():
                hollow = self.loans.stand_ins() if self.loans else {}
                twin = Twin({**self.values(), **hollow, **(values or {})}, self._attributes_then())
                double = self._double(twin, guard)
                fingerprint = Fingerprint([] if self._is_checked else twin.reached)
            self._is_checked = True
            self.generators.restore()
            try:
                yield double
            finally:
                twin.discard()
                with torch.no_grad():
                    self._note(fingerprint.changes())

    def _attributes_then(self) -> dict[int, dict[str, Any]]:
        attributes = {}
        for module, is_training in self.modes:
            now = vars(module)
            then = self.attributes.get(id(module), now)
            unkept = {name: x for name, x in now.items() if name in _OWN_TO_MODULES or then.get(name) is _UNKEPT}
            attributes[id(module)] = then | unkept | {"training": is_training}
        return attributes

    def _double(self, twin: Twin, guard: WriteGuard) -> Double:
        model = self.loop.model
        twin.mute(self.rerun.muted)
        with self.quietly():
            own = twin.of(model)
            if self.keeps_effects:
                twin.shares = lambda value: not _leads_to(model, value)
            subject = twin.of(self.rerun.subject)
        for module in twin.modules():
            self.rerun.prepare(module)
            if hasattr(type(module), "generate"):
                vars(module)["generate"] = Barred("generate")
        if self.loans:
            self.loans.prepare(model, own)
            guard.fetch = self.loans.fetch
        guard.originals = set(map(id, model.parameters()))
        guard.own(twin.clones)

        def forward(batch: Any) -> Any:
            guard.own(tensor for _, tensor in tensors_in(batch))
            with self.rerun.precision():
                return self.rerun.forward(subject, batch)

        def backward(loss: Tensor) -> None:
            """A global's parameters must get no gradient. Only then are inputs named: a checkpoint may refuse those."""
            leaves = list(leaves_of(loss))
            ours = [leaf for leaf in leaves if guard.owns(leaf) or twin.original_of(leaf) is not leaf]
            if ours or not leaves:
                loss.backward(inputs=None if len(ours) == len(leaves) else ours)

        return Double(own, forward, backward, twin.original_of)

    def _note(self, changes: list[Change]) -> None:
        if changes:
            self.loop.replay_trace = f"a replay changed {abridge([f'`{x.name}`' for x in changes], 3)}"
            outcome = "That was put back" if all(x.is_undone for x in changes) else "Not all of that could be put back"
            log.warning("No further step is replayed, since %s. %s.", self.loop.replay_trace, outcome)


_UNKEPT = object()


def _attributes_now(module: nn.Module) -> dict[str, Any]:
    """Those that are not every module's, such as a counter. This is cheap enough for every step."""
    own = vars(module)
    kept = {name: own[name] for name in own.keys() - _OWN_TO_MODULES}
    for name, value in kept.items():
        if isinstance(value, Tensor) and value.numel() > _LARGEST_KEPT:
            kept[name] = _UNKEPT
        elif type(value) in _GENERATORS:
            kept[name] = Twin({}, {}).of(value)
    return kept


def _leads_to(model: nn.Module, value: Any) -> bool:
    trial, parts = Twin({}, {}), {*map(id, model.modules()), *map(id, model.parameters())}
    trial.of(value)
    return any(id(reached) in parts for reached, _ in trial.reached)


def loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
