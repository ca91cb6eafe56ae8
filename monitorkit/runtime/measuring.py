"""Turning what was collected for a job into its stats, histories aside."""

from typing import Any

import torch

from monitorkit.config.expression import Term
from monitorkit.config.functions import UserStat
from monitorkit.plan.job import Job, read_key
from monitorkit.stats.catalog import DistributionStat, Fact, Finding, Label, Stat
from monitorkit.stats.distribution import Distribution, Sketched, Sorted
from monitorkit.stats.reading import Reading
from monitorkit.stats.summary import Summary

Collected = dict[str, Any]  # what the collectors gave, under the keys of `Job.reads`
Column = Reading | list[Any]  # numbers on the device, or labels on the host


def measure(job: Job, collected: Collected, device: torch.device) -> dict[str, Column]:
    distributions: dict[str, Distribution] = {}

    def read(term: Term) -> Reading:
        stat, key = term.stat, read_key(job.spec, term)
        if isinstance(stat, Stat):
            return Reading.of(stat, collected[key])
        if isinstance(stat, Fact):
            return _mean(collected[key][stat.name])
        assert isinstance(stat, DistributionStat)
        if key not in distributions:
            distributions[key] = Sorted(collected[key], device) if job.spec.exact else Sketched(collected[key])
        return Reading(
            stat.compute(distributions[key]),
            (distributions[key].count > 0) & (job.spec.exact or collected[key]["count"] > 0),
        )

    columns: dict[str, Column] = {}
    for key, expression in job.spec.plain_stats.items():
        stat, terms = expression.stat, expression.terms
        if isinstance(stat, Label):
            columns[key] = collected[read_key(job.spec, terms[0])][stat.name]
        elif isinstance(stat, UserStat):
            for entry, column in collected[read_key(job.spec, terms[0])].items():
                if entry is not None and stat.entry in (None, entry):
                    name = f"{stat.function.name}.{entry}" if entry else stat.function.name
                    columns[name] = column if isinstance(column, list) else _mean(column)
        elif not isinstance(stat, Finding):
            columns[key] = read(terms[0]).over(read(terms[1])) if terms[1:] else read(terms[0])
    return columns


def _mean(summary: Summary) -> Reading:
    return Reading(summary["mean"], summary["count"] > 0)
