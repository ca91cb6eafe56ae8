"""What a firing sets off on the host: messages, and the end of the run."""

from collections.abc import Sequence

from monitorkit.errors import MonitorError, plural
from monitorkit.loop import Loop
from monitorkit.messages import RateLimit, log
from monitorkit.sinks.base import Report, describe

_WARNING_GAP_SECS = 30


class Alarms:
    """The actions `warn`, `stop` and `raise`, and the error that ends a run of skips."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._limit = RateLimit(_WARNING_GAP_SECS)
        self._has_stopped = False

    def handle(self, reports: Sequence[Report]) -> None:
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
        if errors and not self._loop.is_interrupted():
            error = MonitorError("\n".join(errors))
            error.step = max(report.step for report in reports if report.firing)
            raise error

    def _stop(self, reason: str) -> None:
        if not self._has_stopped:
            log.warning("%s Stopping.", reason)
        self._has_stopped = True
        self._loop.stop()

    def close(self) -> None:
        for label, count in self._limit.held_back.items():
            log.warning("%s fired %s after its last message; the record has each.", label, plural(count, "more time"))
