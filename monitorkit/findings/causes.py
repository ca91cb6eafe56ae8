"""The events and incidents of one kind, as findings."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from monitorkit.errors import abridge
from monitorkit.events import EXCEPTION, NONFINITE, SEVERITIES, SPIKE, Event
from monitorkit.findings.assessment import Finding

Verdict = dict[str, Any]  # on an incident, as `findings/verdicts.py` makes it


class Firing(NamedTuple):
    """An event, and the step at which later readings cleared it."""

    event: Event
    cleared_at: int | None

    @property
    def severity(self) -> str:
        return self.event.severity if self.cleared_at is None else "note"


def findings_of(
    kind: str,
    firings: Sequence[Firing],
    verdicts: Sequence[Verdict],
    skipped: Collection[int],
    say: Callable[[Event], str],
) -> Iterator[Finding]:
    """One finding, unless incidents trace NaNs to different places, which are different causes.

    Args:
        skipped: The steps that any guard has skipped.
        say: Gives an event's sentence.
    """
    places = [_place(verdict) if kind == NONFINITE else () for verdict in verdicts]
    starts = [verdict["step"] for verdict in verdicts]
    if len(set(places)) < 2:
        yield _finding(kind, firings, verdicts, skipped, say)
        return
    for place in dict.fromkeys(places):
        own_verdicts = [verdict for verdict, at in zip(verdicts, places, strict=True) if at == place]
        own = [x for x in firings if places[max(bisect_right(starts, x.event.step) - 1, 0)] == place]
        yield _finding(kind, own, own_verdicts, skipped, say)


def abandoned(verdict: Verdict) -> Finding:
    """An incident in steps that a resume went back on. It is often the reason, and no fault of this run."""
    text = f"In an attempt that was abandoned for a resume from step {verdict['resumed_from']}: {_story(verdict, None)}"
    step, layer = verdict["step"], verdict["layer"]
    return Finding(verdict["kind"], "note", step, layer, 1, text, [], [verdict["folder"]], {}, is_abandoned=True)


def _finding(
    kind: str,
    firings: Sequence[Firing],
    verdicts: Sequence[Verdict],
    skipped: Collection[int],
    say: Callable[[Event], str],
) -> Finding:
    folders = [verdict["folder"] for verdict in verdicts]
    if not firings:
        first, severity = verdicts[0], "error" if kind == EXCEPTION else "warning"
        text = _story(first, None) + _tally([verdict["step"] for verdict in verdicts], skipped)
        return Finding(kind, severity, first["step"], first["layer"], len(verdicts), text, [], folders, {})

    severity = min((firing.severity for firing in firings), key=SEVERITIES.index)
    lead = _lead(kind, firings)
    layer, text = lead.event.layer or (None if lead.event.group == "total" else lead.event.group), say(lead.event)
    began = min(firing.event.since for firing in firings if (firing.cleared_at is None) == (lead.cleared_at is None))
    places = _places(firings)
    # An incident tells where it began, where a rule can only tell where it showed most.
    if verdict := next((x for x in verdicts if x["incident_step"] >= lead.event.step), None):
        is_placed_by_incident = verdict["layer"] or kind == NONFINITE or verdict["phase"] == "update"
        layer, text = verdict["layer"] if is_placed_by_incident else layer, _story(verdict, text)
        began = min(began, verdict["step"])
        places = {layer: began} if layer else {}
    elif others := [f"{name} from step {since}" for name, since in places.items() if name != layer]:
        text += f" It was also seen in {abridge(others, 6)}."

    text += _tally(sorted({firing.event.step for firing in firings}), skipped, "\n" if "\n" in text else " ")
    if lead.cleared_at is not None:
        last = max(firing.cleared_at or 0 for firing in firings)
        text += f" It had passed by step {last}{', and did no harm that was seen' if kind == SPIKE else ''}."
    monitors = list(dict.fromkeys(firing.event.monitor for firing in firings))
    count = len({firing.event.step for firing in firings})
    return Finding(kind, severity, began, layer, count, text, monitors, folders, places)


def _lead(kind: str, firings: Sequence[Firing]) -> Firing:
    """The firing that the finding is told by. A NaN's or a spike's is the first, since the others follow from it."""

    def precedence(firing: Firing) -> tuple[int, ...]:
        gravity, step = SEVERITIES.index(firing.severity), firing.event.step
        order = (step, gravity) if kind in (NONFINITE, SPIKE) else (gravity, step)
        return firing.cleared_at is not None, *order, not firing.event.skipped

    return min(firings, key=precedence)


def _places(firings: Sequence[Firing]) -> dict[str, int]:
    places: dict[str, int] = {}
    for firing in firings:
        for layer, since in firing.event.places:
            places[layer] = min(since, places.get(layer, since))
    return places


def _story(verdict: Verdict, symptom: str | None) -> str:
    """An autopsy tells all. A cause in the update comes before what it led to, and a ring's verdict after."""
    if verdict["is_replayed"]:
        return verdict["story"]
    parts = [symptom or verdict["cause"], verdict["story"]]
    return " ".join(reversed(parts) if verdict["phase"] == "update" else parts)


def _tally(steps: Sequence[int], skipped: Collection[int], separator: str = " ") -> str:
    if len(steps) < 2:
        return ""
    count = sum(step in skipped for step in steps)
    acted = ", and all were skipped" if count == len(steps) else f", {count:,} skipped" if count else ""
    return f"{separator}It was seen in {len(steps):,} steps, the last at {steps[-1]}{acted}."


def _place(verdict: Verdict) -> tuple[Any, ...]:
    return (verdict["file"], verdict["line"]) if verdict["line"] else (verdict["layer"], verdict["phase"])
