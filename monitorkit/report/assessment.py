"""A finding, and a run's verdict. The console, W&B, the page and `status` all show the same ones."""

from typing import NamedTuple

from monitorkit.errors import abridge, plural
from monitorkit.report.words import SEVERITIES


class Finding(NamedTuple):
    """One cause, however many monitors saw it and however often.

    Attributes:
        step, count: The first step at which it was seen, and the number of such steps.
        monitors: The labels of those that saw it.
        incidents: The folders of its incidents.
    """

    kind: str
    severity: str
    step: int
    layer: str | None
    count: int  # type: ignore[assignment]
    text: str
    monitors: list[str]
    incidents: list[str]


class Assessment(NamedTuple):
    """A run's findings, worst first, and the rules that had a value to test or, with the reason, did not.

    Attributes:
        skipped, clipped: The numbers of steps that guards acted on.
        state: `finished`, `interrupted`, or `None` for a run that is still going or was killed.
    """

    findings: list[Finding]
    checked: list[str]
    unchecked: dict[str, str]
    skipped: int
    clipped: int
    state: str | None

    @property
    def verdict(self) -> str:
        """`error`, `warning`, `ok` or `unchecked`."""
        worst = self.findings[0].severity if self.findings else "note"
        return worst if worst != "note" else "ok" if self.checked else "unchecked"

    @property
    def headline(self) -> str:
        counts = {severity: sum(x.severity == severity for x in self.findings) for severity in SEVERITIES}
        found = ", ".join(plural(count, severity) for severity, count in counts.items() if count)
        if self.verdict == "unchecked":
            return f"Nothing was checked: no rule had a value to test.{f' There is {found}.' if found else ''}"
        if self.verdict == "ok":
            return f"No problem was found by {plural(len(self.checked), 'check')}{f'; {found}' if found else ''}."
        acts = {"skipped": self.skipped, "clipped": self.clipped}
        done = " and ".join(f"{act} {plural(count, 'step')}" for act, count in acts.items() if count)
        return f"Found {found}.{f' The guards {done}.' if done else ''}"

    @property
    def coverage(self) -> list[str]:
        """What was checked and what could not be, as sentences."""
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.unchecked.items():
            by_reason.setdefault(reason, []).append(name)
        lines = [f"Checked: {', '.join(self.checked)}."] if self.checked else []
        lines += [f"Not checked: {', '.join(names)}, since {reason}." for reason, names in by_reason.items()]
        return lines or ["The presets doctor, guarded and stability have rules."]


def summary(assessment: Assessment, most: int = 10) -> str:
    """The verdict, the findings and the coverage, as text."""
    lines = [assessment.headline]
    for finding in assessment.findings[:most]:
        lines.append(f"  {finding.severity}: {finding.kind}. " + finding.text.replace("\n", "\n  "))
    if rest := [finding.kind for finding in assessment.findings[most:]]:
        lines.append(f"  Also: {abridge(rest, 12)}.")
    return "\n".join([*lines, *assessment.coverage])
