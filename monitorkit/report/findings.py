"""A record's firings, values and incidents, gathered into one finding for each cause."""

import math
import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from monitorkit.report import words
from monitorkit.report.assessment import Assessment, Finding
from monitorkit.report.explain import verdicts_along
from monitorkit.report.load import Entry, Firing, Line, Remark, Values, entries, find_record, lineage
from monitorkit.report.words import NONFINITE, SEVERITIES, SPIKE

# Without any rule, a loss or a gradient norm that ends this many times its start, and this large, has diverged.
_GROWTH, _LARGE = 1000, 1e4
_COURSES = {("run", "loss"), ("grad", "l2")}
_ALWAYS_FINITE, _WEIGHT_GRADIENTS = {"run", "param", "metric"}, ("grad",)
_ADVICE = "The preset autopsy skips such a step and finds the line that caused it."


def findings(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """What went wrong in a launch, worst first.

    Each is a dict of `kind`, `severity` (`error`, `warning` or `note`), `step` (the first), `layer`, `count`, `text`,
    and the `monitors` and `incidents` that are its evidence.

    Args:
        dir: As for `load`.
    """
    return [finding._asdict() for finding in assess(dir).findings]


def assess(dir: str | os.PathLike[str]) -> Assessment:
    chain, ledger = lineage(find_record(Path(dir).absolute())), Ledger()
    for entry in entries(chain):
        ledger.add(entry)
    return ledger.assess(verdicts_along(chain))


@dataclass
class _Cause:
    """The firings of one kind: the first at each step, unless a later one there is graver or says more."""

    firings: dict[int, Line] = field(default_factory=dict)
    monitors: dict[str, None] = field(default_factory=dict)


class _Lapse(NamedTuple):
    """A monitor's readings that were not finite: the first, and the steps of all."""

    name: str
    group: str | None
    value: float
    steps: list[int]


class Ledger:
    """A reader of a record's entries that keeps only what findings are made from.

    Attributes:
        monitors: The resolved fields of each, by name.
    """

    def __init__(self) -> None:
        self.monitors: dict[str, Line] = {}
        self._causes: dict[str, _Cause] = {}
        self._skipped: set[int] = set()
        self._clipped: set[int] = set()
        self._tested: set[str] = set()
        self._readings: Counter[tuple[str, str]] = Counter()
        self._reasons: dict[str, str] = {}
        self._state: str | None = None
        self._names: dict[str, str] = {}
        self._last_step: dict[str, int] = {}
        self._lapses: dict[str, _Lapse] = {}
        self._courses: dict[tuple[str, str], list[tuple[int, float]]] = {}  # of the loss and the gradient norm

    def add(self, entry: Entry) -> None:
        match entry:
            case Values():
                self._add_values(entry)
            case Firing():
                self._add_firing(entry.line)
            case Remark(line={"monitors": dict(monitors)}):
                self.monitors, self._names, self._state = self.monitors | monitors, {}, None
            case Remark(line={"type": "unchecked", "monitor": str(name), "reason": str(reason)}):
                self._reasons[name] = reason
            case Remark(line={"type": "end", "state": str(state)}):
                self._state = state

    def _monitor(self, label: str) -> tuple[str, Line]:
        if label not in self._names:
            self._names[label] = words.monitor_name(label, self.monitors)
        return self._names[label], self.monitors.get(self._names[label], {})

    def _add_firing(self, line: Line) -> None:
        name, monitor = self._monitor(line["monitor"])
        if "text" not in line:
            line = _in_words(line, name, monitor)
        step, cause = line["step"], self._causes.setdefault(line["kind"], _Cause())
        cause.firings[step] = min(cause.firings.get(step, line), line, key=_precedence)
        cause.monitors[line["monitor"]] = None
        self._tested.add(name)
        if line.get("skipped"):
            self._skipped.add(step)
        elif "clip" in line.get("then", ()):
            self._clipped.add(step)

    def _add_values(self, values: Values) -> None:
        label, step = values.layout.monitor, values.step
        name, monitor = self._monitor(label)
        when = monitor.get("when") or {}
        for stat, column in zip(values.layout.stats, values.columns, strict=True):
            if stat == "fired":
                continue
            self._last_step[label] = step
            # With a history that has not filled, a rule still tests that the reading is finite.
            is_tested = stat in (when.get("stat"), words.split_history(when.get("stat") or "")[0])
            if is_tested and step >= when.get("after", 0) and any(cell is not None for cell in column):
                self._readings[label, stat] += (monitor.get("log_every") or 1) // (monitor.get("every") or 1)
                if self._readings[label, stat] >= when.get("patience", 1):
                    self._tested.add(name)
                else:
                    self._reasons[name] = f"it needs {when['patience']} readings in a row"
            if bad := _nonfinite(column):
                self._add_lapse(values, words.name_of(stat, monitor), column, bad)
            elif (monitor.get("source"), stat) in _COURSES and "total" in values.layout.groups[:1]:
                self._courses.setdefault((label, stat), []).extend([(step, column[0])] if column[0] else [])

    def _add_lapse(self, values: Values, name: str, column: list[Any], bad: list[int]) -> None:
        layers = [values.layout.groups[i] for i in bad if values.layout.groups[i] != "total"]
        first = _Lapse(name, layers[0] if len(layers) == 1 else None, column[bad[0]], [])
        steps = self._lapses.setdefault(values.layout.monitor, first).steps
        steps += [values.step] * (values.step not in steps[-1:])

    def assess(self, verdicts: Sequence[Line] = ()) -> Assessment:
        """`verdicts` are those on the run's incidents."""
        found: list[Finding] = []
        for kind in dict.fromkeys([*self._causes, *(verdict["kind"] for verdict in verdicts)]):
            cause = self._causes.get(kind, _Cause())
            found += self._of_cause(kind, cause, [verdict for verdict in verdicts if verdict["kind"] == kind])
        found = self._with_lapses(found)
        if not any(finding.kind == "diverging" for finding in found):
            found += list(self._divergences())[:1]
        found.sort(key=lambda finding: (SEVERITIES.index(finding.severity), finding.step))
        rules = {name: monitor["when"] for name, monitor in self.monitors.items() if monitor.get("when")}
        checked = [name for name in dict.fromkeys([*rules, *sorted(self._tested)]) if name in self._tested]
        unchecked = {name: self._why_unchecked(name, rules[name]) for name in rules if name not in self._tested}
        return Assessment(found, checked, unchecked, len(self._skipped), len(self._clipped), self._state)

    def _why_unchecked(self, name: str, when: Line) -> str:
        first = max(when.get("after", 0), self.monitors[name].get("start") or 0)
        is_early = first > max(self._last_step.values(), default=0)
        return self._reasons.get(name) or (f"it begins at step {first:,}" if is_early else "there was no value to test")

    def _of_cause(self, kind: str, cause: _Cause, verdicts: list[Line]) -> Iterator[Finding]:
        """NaNs that incidents trace to different places are different causes."""
        places = [_place(verdict) if kind == NONFINITE else () for verdict in verdicts]
        starts = [verdict["step"] for verdict in verdicts]
        for place in dict.fromkeys(places or [()]):
            own = [verdict for verdict, at in zip(verdicts, places, strict=True) if at == place]
            steps = sorted(cause.firings)
            if len(own) < len(verdicts):
                steps = [step for step in steps if places[max(bisect_right(starts, step) - 1, 0)] == place]
            yield self._finding(kind, [cause.firings[step] for step in steps], own, list(cause.monitors))

    def _finding(self, kind: str, firings: list[Line], verdicts: list[Line], monitors: list[str]) -> Finding:
        steps = [firing["step"] for firing in firings] or [verdict["step"] for verdict in verdicts]
        severities = [firing["severity"] for firing in firings] or ["error" if kind == "exception" else "warning"]
        first = min(firings, key=lambda firing: SEVERITIES.index(firing["severity"]), default={})
        if kind in (NONFINITE, SPIKE) and firings:
            first = firings[0]
        group = first.get("group")
        layer, text = first.get("layer") or (None if group == "total" else group), first.get("text", "")
        if verdicts:
            layer = verdicts[0]["layer"] or (layer if kind != NONFINITE else None)
            # An autopsy tells the whole story, and the ring's verdict follows on from the firing.
            story = verdicts[0]["story"]
            if verdicts[0]["is_replayed"]:
                text = story
            else:
                text = f"{text or verdicts[0]['cause']} {re.sub(f'^At step {steps[0]},? ', 'In that step, ', story)}"
        if len(steps) > 1:
            text += self._tally(steps, "\n" if "\n" in text else " ")
        step = min([*steps, *(verdict["step"] for verdict in verdicts)])
        folders = [verdict["folder"] for verdict in verdicts]
        return Finding(kind, min(severities, key=SEVERITIES.index), step, layer, len(steps), text, monitors, folders)

    def _tally(self, steps: list[int], separator: str) -> str:
        skipped = sum(step in self._skipped for step in steps)
        acted = "" if not skipped else ", and all were skipped" if skipped == len(steps) else f", {skipped:,} skipped"
        return f"{separator}It was seen in {len(steps):,} steps, the last at {steps[-1]}{acted}."

    def _with_lapses(self, found: list[Finding]) -> list[Finding]:
        """Values that are not finite count without any rule. A GradScaler's overflows pass, and are only a note."""
        if not self._lapses:
            return found
        label, lapse = min(self._lapses.items(), key=lambda item: (item[1].steps[0], item[1].group is None))
        is_lasting = any(map(self._is_lasting, self._lapses))
        ending = " The values were still not finite at the last reading." * is_lasting
        if known := [finding for finding in found if finding.kind == NONFINITE]:
            last = max(known, key=lambda finding: finding.step)
            worse = last._replace(severity="error", text=last.text + ending) if is_lasting else last
            return [worse if finding is last else finding for finding in found]
        sources = {self._monitor(label)[1].get("source") for label in self._lapses}
        severity = "error" if is_lasting else "warning" if sources & _ALWAYS_FINITE else "note"
        where = f" of {lapse.group}" if lapse.group else ""
        text = f"At step {lapse.steps[0]} {lapse.name}{where} was {words.number(lapse.value)} ({label}).{ending}"
        advice = "That is routine under a GradScaler or a mask." if severity == "note" else _ADVICE
        count = len({step for lapse in self._lapses.values() for step in lapse.steps})
        monitors = list(self._lapses)
        return [
            *found,
            Finding(NONFINITE, severity, lapse.steps[0], lapse.group, count, f"{text} {advice}", monitors, []),
        ]

    def _is_lasting(self, label: str) -> bool:
        steps, source = self._lapses[label].steps, self._monitor(label)[1].get("source")
        is_last = steps[-1] == self._last_step[label] and steps[-1] not in self._skipped
        return is_last and len(steps) > 1 and source in (*_ALWAYS_FINITE, *_WEIGHT_GRADIENTS)

    def _divergences(self) -> Iterable[Finding]:
        for (label, stat), course in self._courses.items():
            limit = max(_LARGE, _GROWTH * abs(course[0][1])) if course else math.inf
            if len(course) > 3 and all(value > limit for _, value in course[-3:]):
                steps = [step for step, value in course if value > limit]
                text = (
                    f"By step {course[-1][0]} {words.name_of(stat, self._monitor(label)[1])} had grown from "
                    f"{words.number(course[0][1])} to {words.number(course[-1][1])}. Lower the learning rate, or add a "
                    "warm-up or gradient clipping."
                )
                yield Finding("diverging", "warning", steps[0], None, len(steps), text, [label], [])


def _nonfinite(column: list[Any]) -> list[int]:
    try:
        if math.isfinite(sum(column)):
            return []
    except TypeError:  # it has gaps, or text
        pass
    return [index for index, cell in enumerate(column) if isinstance(cell, float) and not math.isfinite(cell)]


def _in_words(line: Line, name: str, monitor: Line) -> Line:
    """A firing of the first release. For a NaN, its `layer` is only the first of the parameters."""
    line = line | {"layer": None} if line.get("threshold") is None else line
    kind, severity = words.kind_of(line, name, monitor), words.severity_of(line, monitor)
    return line | {"kind": kind, "severity": severity, "text": words.sentence(line, monitor)}


def _precedence(firing: Line) -> tuple[int, bool]:
    return SEVERITIES.index(firing["severity"]), not firing.get("skipped")


def _place(verdict: Line) -> tuple[Any, ...]:
    return (verdict["file"], verdict["line"]) if verdict["line"] else (verdict["layer"], verdict["phase"])
