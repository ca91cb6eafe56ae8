"""The plan in print."""

import textwrap
from collections.abc import Sequence

from monitorkit.errors import plural
from monitorkit.plan.job import Job
from monitorkit.plan.survey import Outlook

_WIDTH = 110


def brief(outlooks: Sequence[Outlook]) -> str:
    """A line for start-up."""
    names = list(dict.fromkeys(outlook.job.spec.name for outlook in outlooks))
    if not names:
        return "No monitors are on."
    return f"{plural(len(names), 'monitor')}, {plural(sum(len(o.keys) for o in outlooks), 'key')}: {', '.join(names)}"


def full(outlooks: Sequence[Outlook], notes: Sequence[str]) -> str:
    """The dispatch table, then each job's layers and keys."""
    rows = [("hook", "monitor", "source", "layers", "frequency", "keys", "bytes read")]
    details = []
    for outlook in outlooks:
        job, layers, keys = outlook.job, outlook.layers, outlook.keys
        counts = f"{len(layers):,}", _frequency(job), f"{len(keys):,}", _size(outlook.bytes_read)
        rows.append((job.hook.name, job.label, job.spec.source, *counts))
        details += ["", f"{job.label} at {job.hook.name}", _listing("layers", layers), _listing("keys", keys)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([brief(outlooks), "", *table, *details, *(f"\nNote: {note}" for note in notes)])


def _listing(title: str, names: Sequence[str]) -> str:
    indent = f"  {title}:".ljust(10)
    return textwrap.fill(
        ", ".join(names) or "none yet",
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _frequency(job: Job) -> str:
    spec, unit = job.spec, job.hook.clock
    if unit == "once":
        return "each call"
    parts = [f"every {unit}" if spec.every == 1 else f"every {spec.every:,} {unit}s"]
    if spec.start:
        parts.append(f"from {spec.start:,}")
    if spec.stop is not None:
        parts.append(f"before {spec.stop:,}")
    if spec.over != "step":
        parts.append(f"reported per {spec.over}")
    elif spec.log_every != spec.every:
        parts.append(f"logged every {spec.log_every:,}")
    return ", ".join(parts)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
