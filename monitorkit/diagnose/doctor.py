"""The source `check`: it shows each due step to the checks, and hands their answers to the rules as facts."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.config.spec import MonitorSpec
from monitorkit.diagnose.calls import Calls, FunctionCall
from monitorkit.diagnose.checks.base import CannotCheck, Check, DoesNotApply
from monitorkit.diagnose.objects import Unrepeatable
from monitorkit.diagnose.replay import Replay
from monitorkit.diagnose.sandbox import WriteGuard
from monitorkit.distributed.exchange import spreads
from monitorkit.engine.clock import Schedule
from monitorkit.errors import in_brief
from monitorkit.events import Evidence
from monitorkit.messages import log
from monitorkit.paths import import_object
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer
from monitorkit.sources.base import Listener, Number, Source, Sources
from monitorkit.stats.checks import CHECKS

# For a check that gathers, and whose monitor has no `stop`.
_GATHERED_STEPS = 20


@dataclass
class _Entry:
    """A check, its monitor, and what came of it when it was last due."""

    check: Check
    spec: MonitorSpec
    result: Evidence | CannotCheck | None = None


class Doctor(Source):
    """The checks of one run. They hear the forward pass in a replay or, where there can be none, as it happens.

    The engine says when each is due, as for any monitor. One that gathers answers at its monitor's last due step.
    """

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._entries: dict[str, _Entry] = {}
        self._due: dict[str, bool] = {}  # the checks of the current step, each with whether it is to answer
        self._step: int | None = None
        self._replay: Replay | None = None
        self._calls: Calls | None = None
        self._live = ExitStack()
        context.cleanup.callback(self.stop_listening)

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        for name in CHECKS.keys() & fields:
            check = import_object(f"monitorkit.diagnose.checks.{CHECKS[name].path}", "check")(self.context)
            self.context.cleanup.callback(check.close)
            self._entries[name] = _Entry(check, job.spec)

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        if n != self._step:
            self._step, self._due, self._replay, self._calls = n, {}, None, None
        for name in sorted(CHECKS.keys() & listener.fields - self._due.keys()):
            entry = self._entries[name]
            if entry.check.gathers and entry.result is not None:
                continue
            self._due[name] = not entry.check.gathers or self._is_last(entry.spec, n)
            with self._failing([name]):
                entry.check.begin()
        if self._calls is None and (listeners := self._listeners()) and not self._replays_loss():
            self._calls = self._live.enter_context(Calls(self.model, listeners))

    def _is_last(self, spec: MonitorSpec, n: int) -> bool:
        schedule = Schedule.of(spec, self.context.first_step())
        if spec.stop is None:
            schedule = schedule._replace(stop=schedule.start + _GATHERED_STEPS)
        return schedule.next_due(n + 1) == math.inf

    def _replays_loss(self) -> bool:
        return self.context.loop.reruns_loss and not (self.context.why_no_rerun() or self.context.loop.replay_trace)

    def _answering(self) -> dict[str, Check]:
        return {name: self._entries[name].check for name, is_answering in self._due.items() if is_answering}

    def _listeners(self) -> dict[str, Callable[[FunctionCall], None]]:
        return {name: partial(self._show_call, check) for name, check in self._answering().items() if check.listens}

    def _show_call(self, check: Check, call: FunctionCall) -> None:
        if not self.context.loop.is_evaluating:
            check.see_call(call)

    def see_batch(self, batch: Any) -> None:
        for name in list(self._due):
            with self._failing([name]):
                self._entries[name].check.see_batch(batch)
        needy = [name for name, check in self._answering().items() if check.probes or check.listens]
        if needy and self._replay is None and not self.context.why_no_rerun():
            with self._failing(needy):
                self._replay = Replay.of(batch, self.context, list(self.model.modules()))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for name in list(self._due):
            with self._failing([name]):
                self._entries[name].check.before_step(optimizer)

    def stop_listening(self) -> None:
        self._live.close()

    def numbers(self, facts: Collection[str], probe: Probe, hook: str) -> dict[str, Number | None]:
        self._compare_ranks(facts)
        if self._calls is None and self._replay is not None and (listeners := self._listeners()):
            with self._failing(list(listeners)), self._replay.sandbox(guard := WriteGuard()) as double:
                self._calls, batch = Calls(double.model, listeners), self._replay.batch()
                self._calls.original_of = double.original_of
                with torch.enable_grad(), guard, self._calls:
                    double.forward(batch)
        if self._calls is not None:
            for name, error in self._calls.errors.items():
                self._give_up(name, error)
        answers: dict[str, Number | None] = {}
        for name, check in self._answering().items():
            if name in facts:
                check.replay = self._replay
                with self._failing([name]):
                    self._entries[name].result = evidence = check.answer()
                    answers[name] = float(evidence.value)
                check.replay = None
                check.close()
        self._due, self._replay, self._calls = {}, None, None
        return answers

    def _compare_ranks(self, facts: Collection[str]) -> None:
        """Which checks take part follows from the plan and the clock, and not from how they have fared on this rank."""
        shares: dict[str, Tensor | None] = {}
        for name in sorted(self._entries.keys() & facts):
            entry = self._entries[name]
            if entry.check.shared and (not entry.check.gathers or self._is_last(entry.spec, self.context.loop.step())):
                shares[name] = None
                with self._failing([name]):
                    shares[name] = entry.check.share() if name in self._due else None
        sizes = [self._entries[name].check.shared for name in shares]
        for name, spread in zip(shares, spreads(list(shares.values()), sizes, self.context.loop.device), strict=True):
            if spread is not None:
                self._entries[name].check.spread = spread
            elif name in self._due:
                self._give_up(name, CannotCheck("it failed on another rank, whose log is in the run's folder"))

    @contextmanager
    def _failing(self, names: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for name in names:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        """For this step. The verdict tells of it. The error itself is not kept, since it holds the step's tensors."""
        self._due.pop(name, None)
        if isinstance(error, CannotCheck):
            self._entries[name].result = type(error)(str(error))
        else:
            detail = str(error) if isinstance(error, Unrepeatable) else in_brief(error)
            log.info("The check %s has failed: %s", name, detail)
            self._entries[name].result = CannotCheck(f"it could not be run on this model ({detail})")

    def evidence(self, stat: str) -> Evidence | None:
        result = self._entries[stat].result if stat in self._entries else None
        return result if isinstance(result, Evidence) and result.text else None

    def _obstacle(self, job: Job) -> CannotCheck | None:
        results = (self._entries[stat.key].result for stat in job.spec.stats if stat.key in self._entries)
        return next((result for result in results if isinstance(result, CannotCheck)), None)

    def applies(self, job: Job) -> bool:
        return not isinstance(self._obstacle(job), DoesNotApply)

    def why_no_value(self, job: Job) -> str | None:
        obstacle = self._obstacle(job)
        return None if obstacle is None else str(obstacle)
