"""Summaries straight from a backend."""

from monitorkit.devices import CPU
from monitorkit.kernels.backend import Backend, Summarizer
from monitorkit.kernels.rows import by_owner
from monitorkit.stats.summary import concat, empty


def fields_of(stats):
    return tuple(sorted({"count", *(field for stat in stats for field in stat.needs)}))


def summarize(tensors, fields, device=CPU, backend=None):
    """A row per tensor, finished on `device`."""
    found = Summarizer(backend or Backend(), tuple(fields))(tensors)
    parts = [by_owner(found, fields, device)] if found else []
    return concat([*parts, empty(fields, (len(tensors) - sum(len(part["count"]) for part in parts),), device)])
