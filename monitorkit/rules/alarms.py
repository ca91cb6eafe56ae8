"""What a firing sets off on the host: messages, and the end of the run."""

import math
import time
from collections.abc import Callable, Sequence

from lightning.pytorch import Trainer

from monitorkit.errors import MonitorError, plural
from monitorkit.messages import log
from monitorkit.sinks.base import Firing, Report

_WARNING_GAP_SECS = 30


def describe(report: Report, firing: Firing) -> str:
    rule = report.job.spec.rule
    assert rule is not None
    if firing.threshold is None:
        stat = report.job.spec.tested
        finding = f"{stat.plain.key if stat else rule.stat} is {firing.value}, which is not finite"
    else:
        side = "above" if firing.value > firing.threshold else "below"
        finding = f"{rule.stat} is {firing.value:.4g}, {side} {firing.threshold:g}"
    blamed = "most of all" if firing.threshold is not None else "including"
    where = firing.group + (f" ({blamed} {firing.layer})" if firing.layer else "")
    where += f" on rank {firing.rank}" if firing.rank is not None else ""
    outcome = " The step was skipped." if firing.skipped else " The gradients were clipped." * ("clip" in rule.then)
    # A hint about a threshold would misdiagnose a NaN.
    is_apt = firing.threshold is not None or (rule.above is None and rule.below is None)
    hint = f" {rule.hint}" if rule.hint and is_apt else ""
    return f"{report.job.label} fired at step {report.step} in {where}: {finding}.{outcome}{hint}"


class RateLimit:
    """Lets one message per monitor and kind of event through in any span of `gap` seconds."""

    def __init__(self, gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._gap = gap
        self._clock = clock
        self._last: dict[tuple[str, object], float] = {}
        self.held_back: dict[str, int] = {}

    def admit(self, monitor: str, text: str, kind: object = None) -> str | None:
        now = self._clock()
        if now - self._last.get((monitor, kind), -math.inf) < self._gap:
            self.held_back[monitor] = self.held_back.get(monitor, 0) + 1
            return None
        self._last[monitor, kind] = now
        more = self.held_back.pop(monitor, 0)
        return f"{text} It fired {plural(more, 'more time')} since the last message." if more else text


class Alarms:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._limit = RateLimit(_WARNING_GAP_SECS)
        self._minimums: tuple[int | None, int | None] | None = None

    def sound(self, reports: Sequence[Report]) -> None:
        errors = []
        for report in reports:
            rule, firing, label = report.job.spec.rule, report.firing, report.job.label
            if rule is None or firing is None:
                continue
            text = describe(report, firing)
            # Stopping says it too.
            tells = {"warn", "alert"} & {*rule.then} and "stop" not in rule.then
            if tells and (admitted := self._limit.admit(label, text, firing.threshold is None)):
                log.warning("%s", admitted)
            if firing.level_changed:
                log.warning(
                    "%s fired %d times in a row up to step %d: the level has changed, and is the new baseline.",
                    *(label, rule.max_consecutive, report.step),
                )
            if firing.exhausted:
                errors.append(
                    f"{text} That makes {rule.max_consecutive} skipped steps in a row (when.max_consecutive), so "
                    "training is not recovering. Check the data and the learning rate, and resume from a checkpoint."
                )
            elif "raise" in rule.then:
                errors.append(text)
            elif "stop" in rule.then:
                self._stop(text)
        if errors and not self._trainer.interrupted:
            error = MonitorError("\n".join(errors))
            error.step = max(report.step for report in reports if report.firing)
            raise error

    def _stop(self, reason: str) -> None:
        loop = self._trainer.fit_loop
        if self._minimums is None:
            log.warning("%s Stopping.", reason)
            self._minimums = loop.min_epochs, loop.epoch_loop.min_steps
        # Lightning would otherwise train on until these are reached.
        loop.min_epochs = loop.epoch_loop.min_steps = None
        self._trainer.should_stop = True

    def close(self) -> None:
        for label, count in self._limit.held_back.items():
            log.warning("%s fired %s after its last message; the record has each.", label, plural(count, "more time"))
        if self._minimums is not None:
            self._trainer.fit_loop.min_epochs, self._trainer.fit_loop.epoch_loop.min_steps = self._minimums
