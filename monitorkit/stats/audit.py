"""Words for what a parameter's other stats show. These run on the host, on a row of plain values."""

from collections.abc import Mapping
from typing import Any

UNUSED_INPUTS = ("param.count", "param.trainable", "param.in_optimizer", "grad.count")
AUDIT_INPUTS = (*UNUSED_INPUTS, "param.tied", "param.moved", "grad.absmax")
# The results of `audit` that are no cause for concern.
FROZEN, SOUND = ("frozen", "tied, frozen"), (None, "tied")


def unused(row: Mapping[str, Any]) -> str | None:
    # A step that returned no loss leaves every parameter without a gradient, and this says so too.
    expects_one = row["param.count"] and row["param.trainable"] and row["param.in_optimizer"]
    return "no gradient" if expects_one and row["grad.count"] is None else None


def audit(row: Mapping[str, Any]) -> str | None:
    findings = ["tied"] if row["param.tied"] else []
    if row["param.trainable"] is False:
        findings.append("frozen")
    elif row["param.in_optimizer"] is False:
        findings.append("in no optimizer")
    elif problem := unused(row):
        findings.append(problem)
    elif row["param.moved"] is not None:  # one step is too few: LoRA's first gradients are zero by design
        if row["grad.absmax"] == 0:
            findings.append("all-zero gradient")
        if not row["param.moved"]:
            findings.append("never moved")
    return ", ".join(findings) or None
