"""The source `check`: it shows each due step to the checks, and hands their answers to the rules as facts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from monitorkit.diagnose import batches
from monitorkit.diagnose.calls import Calls, FunctionCall
from monitorkit.diagnose.checks import data, forward, leaks, modes, parameters
from monitorkit.diagnose.checks.base import CannotCheck, Check
from monitorkit.diagnose.replay import Replay
from monitorkit.diagnose.sandbox import WriteGuard
from monitorkit.diagnose.state import Unrepeatable
from monitorkit.messages import log
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer
from monitorkit.sources.base import Evidence, Listener, Number, Source, Sources

CHECKS: dict[str, type[Check]] = {
    "not_in_optimizer": parameters.NotInOptimizer,
    "no_gradient": parameters.NoGradient,
    "updates_lost": parameters.UpdatesLost,
    "stale_gradients": parameters.StaleGradients,
    "eval_mode": modes.EvalMode,
    "random_eval": modes.RandomEval,
    "softmax_twice": forward.SoftmaxTwice,
    "missing_log": forward.MissingLog,
    "loss_broadcast": forward.LossBroadcast,
    "input_range": forward.InputRange,
    "dead_share": forward.DeadShare,
    "sample_mixing": leaks.SampleMixing,
    "future_leak": leaks.FutureLeak,
    "repeated_batches": data.RepeatedBatches,
    "replica_drift": data.ReplicaDrift,
}
# For a check that gathers, and whose monitor has no `stop`.
_GATHERED_STEPS = 20


class Doctor(Source):
    """The checks of one run. They hear the forward pass in a replay or, where there can be none, as it happens."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._checks: dict[str, Check] = {}
        self._spans: dict[str, int] = {}  # the steps that each gathers over
        self._first_step: dict[str, int] = {}
        self._due: dict[str, Check] = {}
        self._answering: dict[str, Check] = {}
        self._evidence: dict[str, Evidence] = {}
        self._reasons: dict[str, str] = {}
        self._step: int | None = None
        self._replay: Replay | None = None
        self._calls: Calls | None = None
        self._live = ExitStack()
        context.cleanup.callback(self.stop_listening)

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        spec = job.spec
        for name in CHECKS.keys() & fields:
            self._checks[name] = check = CHECKS[name](self.context)
            self.context.cleanup.callback(check.close)
            # Its last due step is at most `every` before its stop.
            self._spans[name] = _GATHERED_STEPS if spec.stop is None else spec.stop - spec.start - spec.every + 1

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        if n != self._step:
            self._step, self._due, self._answering, self._replay, self._calls = n, {}, {}, None, None
        for name in sorted(CHECKS.keys() & listener.fields - self._due.keys()):
            check = self._checks[name]
            if check.gathers and (name in self._evidence or name in self._reasons):
                continue
            self._due[name] = check
            if not check.gathers or n - self._first_step.setdefault(name, n) + 1 >= self._spans[name]:
                self._answering[name] = check
            self._attempt(name, check.begin)
        if self._calls is None and self._listeners() and not self._replays_loss():
            self._calls = self._live.enter_context(Calls(self.model, self._listeners()))

    def _replays_loss(self) -> bool:
        return self.context.loop.reruns_loss and not self.context.why_no_rerun()

    def _listeners(self) -> dict[str, Callable[[FunctionCall], None]]:
        def hearing(check: Check) -> Callable[[FunctionCall], None]:
            return lambda call: None if self.context.loop.is_evaluating else check.see_call(call)

        return {name: hearing(x) for name, x in self._answering.items() if type(x).see_call is not Check.see_call}

    def see_batch(self, batch: Any) -> None:
        for name, check in list(self._due.items()):
            self._attempt(name, check.see_batch, batch)
        needy = [name for name, check in self._answering.items() if check.probes or name in self._listeners()]
        if needy and self._replay is None and not self.context.why_no_rerun():
            with self._failing(needy):
                self._replay = Replay.of(batch, self.context, list(self.model.modules()))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        for name, check in list(self._due.items()):
            self._attempt(name, check.before_step, optimizer)

    def stop_listening(self) -> None:
        self._live.close()

    def numbers(self, facts: Collection[str], probe: Probe, hook: str) -> dict[str, Number | None]:
        if self._calls is None and self._replay is not None and (listeners := self._listeners()):
            self._calls, guard = Calls(self.model, listeners), WriteGuard()
            batch = batches.copied(self._replay.batch)
            with self._failing(list(listeners)), self._replay.sandbox(guard), torch.enable_grad(), guard, self._calls:
                self._replay.forward(batch)
        for name, error in self._calls.errors.items() if self._calls else ():
            self._give_up(name, error)
        answers: dict[str, Number | None] = {}
        for name in [name for name in self._answering if name in facts]:
            check = self._checks[name]
            check.replay = self._replay
            with self._failing([name]):
                self._evidence[name] = check.answer()
                answers[name] = float(self._evidence[name].value)
            check.replay = None
            check.close()
        self._due, self._answering, self._replay, self._calls = {}, {}, None, None
        return answers

    def _attempt(self, name: str, method: Callable[..., None], *args: Any) -> None:
        with self._failing([name]):
            method(*args)

    @contextmanager
    def _failing(self, names: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for name in names:
                self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        """For this step. That a check does not apply is left for the summary."""
        self._due.pop(name, None)
        self._answering.pop(name, None)
        if isinstance(error, CannotCheck):
            self._reasons[name] = str(error)
            return
        detail = str(error) if isinstance(error, Unrepeatable) else f"{type(error).__name__}: {error}"
        reason = f"it could not be run on this model ({detail.splitlines()[0]})"
        if reason not in self._reasons.values():
            log.info("The check %s is left out, since %s.", name, reason)
        self._reasons[name] = reason

    def evidence(self, stat: str) -> Evidence | None:
        evidence = self._evidence.get(stat)
        return evidence if evidence and evidence.text else None

    def why_no_value(self, job: Job) -> str | None:
        return next((self._reasons[x.key] for x in job.spec.stats if x.key in self._reasons), None)
