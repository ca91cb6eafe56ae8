"""Values that were not finite, which count whether or not any rule saw them."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from monitorkit.events import NONFINITE
from monitorkit.findings import words
from monitorkit.findings.assessment import Finding

_ALWAYS_FINITE = ("run", "param", "metric")
_WEIGHT_GRADIENTS = ("grad",)
_ADVICE = "The preset autopsy skips such a step and finds the line that caused it."


class _Lapse(NamedTuple):
    """A monitor's readings that were not finite: the first, and the steps of all."""

    name: str
    source: str | None
    group: str | None
    value: float
    steps: list[int]


class Lapses:
    """Each monitor's. From the first on, it has to be given all of that monitor's values."""

    def __init__(self) -> None:
        self.by_label: dict[str, _Lapse] = {}
        self._last_step: dict[str, int] = {}

    def add(
        self, label: str, monitor: words.Fields, step: int, stat: str, groups: Sequence[str], column: list[Any]
    ) -> None:
        self._last_step[label] = step
        if not (bad := nonfinite(column)):
            return
        if label not in self.by_label:
            layers = [groups[index] for index in bad if groups[index] != "total"]
            layer = layers[0] if len(layers) == 1 else None
            self.by_label[label] = _Lapse(
                words.name_of(stat, monitor), monitor.get("source"), layer, column[bad[0]], []
            )
        if step not in (steps := self.by_label[label].steps)[-1:]:
            steps.append(step)

    def joined_with(self, found: list[Finding], skipped: Collection[int]) -> list[Finding]:
        """They worsen a rule's finding if they last. Alone, those that pass as a GradScaler's do are only a note."""
        if not self.by_label:
            return found
        is_lasting = any(self._is_lasting(label, skipped) for label in self.by_label)
        ending = " The values were still not finite at the last reading." if is_lasting else ""
        if known := [finding for finding in found if finding.kind == NONFINITE]:
            last = max(known, key=lambda finding: finding.step)
            worse = last._replace(severity="error", text=last.text + ending) if is_lasting else last
            return [worse if finding is last else finding for finding in found]

        label, first = min(self.by_label.items(), key=lambda item: (item[1].steps[0], item[1].group is None))
        is_never_routine = any(lapse.source in _ALWAYS_FINITE for lapse in self.by_label.values())
        severity = "error" if is_lasting else "warning" if is_never_routine else "note"
        step, where = first.steps[0], f" in {first.group}" if first.group else ""
        advice = "That is routine under a GradScaler or a mask." if severity == "note" else _ADVICE
        text = f"At step {step} {first.name}{where} was {words.number(first.value)} ({label}).{ending} {advice}"
        count = len({step for lapse in self.by_label.values() for step in lapse.steps})
        places = {first.group: step} if first.group else {}
        return [*found, Finding(NONFINITE, severity, step, first.group, count, text, list(self.by_label), [], places)]

    def _is_lasting(self, label: str, skipped: Collection[int]) -> bool:
        lapse = self.by_label[label]
        is_last = lapse.steps[-1] == self._last_step[label] and lapse.steps[-1] not in skipped
        return is_last and len(lapse.steps) > 1 and lapse.source in (*_ALWAYS_FINITE, *_WEIGHT_GRADIENTS)


def nonfinite(column: list[Any]) -> list[int]:
    try:
        if math.isfinite(sum(column)):
            return []
    except TypeError:  # it has gaps, or text
        pass
    return [index for index, cell in enumerate(column) if isinstance(cell, float) and not math.isfinite(cell)]
