"""What a firing sets off on the host: messages, and the end of the run."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence

from monitorkit.config.rule import RuleSpec
from monitorkit.errors import MonitorError, plural
from monitorkit.loop import Loop
from monitorkit.messages import RateLimit, log
from monitorkit.rules.backups import holds_nan
from monitorkit.sinks.base import Report

_WARNING_GAP_SECS = 30
# A guard that skips more than this many of so many steps may be starving the run.
_MOST_SKIPS, _RECENT_STEPS = 5, 100


class Alarms:
    """The actions `warn`, `report`, `stop` and `raise`, and the error that ends a run of skips."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._limit = RateLimit(_WARNING_GAP_SECS)
        self._has_stopped = False
        self._reported: set[tuple[str, str, str]] = set()
        self._skips: dict[str, deque[int]] = defaultdict(deque)  # the recent steps that each guard has skipped
        self._next_share_warning: dict[str, int] = {}

    def handle(self, reports: Sequence[Report]) -> None:
        errors = []
        for report in reports:
            rule, firing, label = report.job.spec.rule, report.firing, report.job.label
            if rule is None or firing is None:
                continue
            text = report.message
            # Stopping says it too.
            tells = {"warn", "alert"} & {*rule.then} and "stop" not in rule.then
            if tells and (admitted := self._limit.admit(label, text, firing.threshold is None)):
                log.warning("%s", admitted)
            if "report" in rule.then and (label, firing.kind, firing.severity) not in self._reported:
                self._reported.add((label, firing.kind, firing.severity))
                log.log(logging.INFO if firing.severity == "note" else logging.WARNING, "%s", text)
            if firing.skipped:
                self._count_skip(report, rule)
            if firing.level_changed:
                self._skips.pop(label, None)
                log.warning(
                    "%s fired %d times in a row up to step %d: the level has changed, and is the new baseline.",
                    *(label, rule.max_consecutive, report.step),
                )
            if firing.exhausted:
                errors.append(
                    f"{text} That makes at least {rule.max_consecutive} skipped steps in a row (when.max_consecutive), "
                    "so training is not recovering. Check the data and the learning rate, and resume from a checkpoint."
                )
            elif "raise" in rule.then:
                errors.append(text)
            elif "stop" in rule.then:
                self._stop(text)
        if errors and not self._loop.is_interrupted():
            error = MonitorError("\n".join(errors))
            error.step = max(report.step for report in reports if report.firing)
            raise error

    def _count_skip(self, report: Report, rule: RuleSpec) -> None:
        label, step, skips = report.job.label, report.step, self._skips[report.job.label]
        if step not in skips:
            skips.append(step)
        while skips[0] <= step - _RECENT_STEPS:
            skips.popleft()
        # One unbroken run ends in a message of its own: a new level, or an error.
        is_one_run = len(skips) == step - skips[0] + 1 and len(skips) <= rule.max_consecutive
        if len(skips) > _MOST_SKIPS and not is_one_run and step >= self._next_share_warning.get(label, 0):
            self._next_share_warning[label] = 2 * step + _RECENT_STEPS
            log.warning(
                "%s has skipped %d of the last %d steps, up to step %d, and the model learns nothing from them. "
                "If those batches are sound, as a rare class or task is, loosen %s; if not, mend the data.",
                *(label, len(skips), min(step + 1, _RECENT_STEPS), step, report.job.spec.path("when")),
            )

    def _stop(self, reason: str) -> None:
        if not self._has_stopped:
            log.warning("%s Stopping.", reason)
            if self._loop.withhold_checkpoints(lambda: holds_nan(self._loop.model.parameters())):
                log.warning("The weights hold NaN, so no further checkpoint is saved over the earlier ones.")
        self._has_stopped = True
        self._loop.stop()

    def close(self) -> None:
        for label, count in self._limit.held_back.items():
            log.warning("%s fired %s after its last message; the record has each.", label, plural(count, "more time"))
