"""What becomes of events: they go to the ledger, the record and the sinks, and then to their rules' actions."""

import logging
from collections.abc import Iterator, Sequence

from monitorkit.catalog import ACTIONS
from monitorkit.errors import MonitorError
from monitorkit.events import OVERFLOW, Event
from monitorkit.findings.assessment import Assessment
from monitorkit.incidents.recorder import Recorder
from monitorkit.messages import log
from monitorkit.session import actions
from monitorkit.sinks.record import Record

_MOST_IN_SUMMARY = 10


class Responder:
    """The actions of one session.

    Args:
        record: `None` on the ranks that keep none.
    """

    def __init__(self, run: actions.Run, record: Record | None) -> None:
        self._run = run
        self._record = record
        self._actions: dict[str, actions.Action] = {}
        for name, info in ACTIONS.items():
            self._actions[name] = getattr(actions, info.class_name)(run)
        self._printed: set[str] = set()  # the kinds of which the console has shown a firing

    def _by_action(self, events: Sequence[Event]) -> Iterator[tuple[actions.Action, list[Event]]]:
        for name, action in self._actions.items():
            own = []
            for event in events:
                if name in event.actions and (event.is_firing or (event.kind == OVERFLOW and action.takes_overflows)):
                    own.append(event)
            if own:
                yield action, own

    def react(self, events: Sequence[Event], next_update: int, recorder: Recorder) -> None:
        self._run.incidents.note(events)
        for action, own in self._by_action(events):
            action.react(own, next_update, recorder)

    def note(self, events: Sequence[Event]) -> None:
        ledger = self._run.ledger
        for event in events:
            if event.kind == OVERFLOW:
                continue
            ledger.add_event(event)
            text = ledger.sentence(event) if event.is_firing else ""
            if self._record:
                self._record.add_event(event, text)
            self._run.tell_sinks("note_event", event, text)

    def handle(self, events: Sequence[Event], recorder: Recorder) -> None:
        """Raises `MonitorError` if an action asks to, once all have been carried out."""
        errors = []
        for action, own in self._by_action(events):
            errors += action.handle(own, recorder)
            if action.prints:
                self._printed.update(event.kind for event in own)
        for event in events:
            if event.level_changed:
                most = self._run.ledger.fields_of(event.monitor)["when"]["max_consecutive"]
                text = "%s fired %d times in a row up to step %d: the level has changed, and is the new baseline."
                log.warning(text, event.monitor, most, event.step)
        if errors and not self._run.loop.is_interrupted():
            error = MonitorError("\n".join(dict.fromkeys(errors)))
            error.step = max(event.step for event in events if event.is_firing)
            raise error

    def summarise(self, assessment: Assessment, folder: object) -> None:
        """The verdict and a line for each finding. One that no action has shown is told in full."""
        lines = [f"{assessment.headline} See {folder}"]
        for finding in assessment.findings[:_MOST_IN_SUMMARY]:
            is_known = finding.kind in self._printed or finding.incidents
            lines.append(f"  {finding.title}" if is_known else f"  {finding.severity}: {finding.kind}. {finding.text}")
        if rest := assessment.findings[_MOST_IN_SUMMARY:]:
            lines.append(f"  and {len(rest)} more, which `monitorkit status` lists")
        self._run.messages.show("\n".join(lines), logging.INFO)
        for line in assessment.coverage:
            log.info("%s", line)

    def close(self) -> None:
        for action in self._actions.values():
            action.close()
