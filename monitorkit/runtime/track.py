"""What one job remembers between readings, and how what was collected for it becomes a result."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.registry import KINDS
from monitorkit.config.expression import Expression, Term
from monitorkit.plan.job import Job, read_key
from monitorkit.stats.catalog import DistributionStat, Stat, digest_keys
from monitorkit.stats.channels import digest
from monitorkit.stats.distribution import Distribution, Sketched, Sorted
from monitorkit.stats.history import History
from monitorkit.stats.reading import Reading

Collected = dict[str, Any]  # what the collectors gave, under the keys of `Job.reads`
Readings = dict[Any, Reading]


@dataclass
class Result:
    """
    Attributes:
        readings: A value per group, by the stat's key.
        tensors: Whole vectors or features for a file, by group and stat.
    """

    readings: dict[str, Reading] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)


class Track:
    """A job whose stats are numbers.

    Attributes:
        period: What one report covers: a `step`, an `epoch` or the `run`.
        last_read: The `n` of the last reading. LBFGS and accumulation call a hook several times for one `n`.
    """

    def __init__(self, job: Job, period: str, device: torch.device) -> None:
        self.job = job
        self.period = period
        self.last_read: int | None = None
        self._device = device
        self._pooled: Collected = {}
        self._sums: dict[Any, tuple[Tensor, Tensor]] = {}  # the sum and the number of the readings, for `reduce: mean`
        self._histories = {
            stat.plain.key: History(len(job.groups), job.spec.window, device) for stat in job.spec.stats if stat.history
        }

    def report(self, collected: Collected) -> Result:
        return self._conclude(self._measure(collected))

    def pool(self, collected: Collected) -> None:
        """Adds a reading to the open period."""
        if self.job.spec.reduce == "mean":
            for key, (value, known) in self._measure(collected).items():
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + value.where(known, 0.0), count + known.long()
        elif self._pooled:
            pools = {key: KINDS[read.probe.kind].pool for key, read in self.job.reads.items()}
            self._pooled = {key: pools[key](self._pooled[key], new) for key, new in collected.items()}
        else:
            self._pooled = collected

    def close_period(self) -> Result | None:
        pooled, sums, self._pooled, self._sums = self._pooled, self._sums, {}, {}
        if sums:
            return self._conclude({key: Reading(total / count, count > 0) for key, (total, count) in sums.items()})
        return self.report(pooled) if pooled else None

    def _measure(self, collected: Collected) -> Readings:
        """Each stat without its history."""
        distributions: dict[str, Distribution] = {}

        def term(term: Term) -> Reading:
            key = read_key(self.job.spec, term)
            if isinstance(term.stat, Stat):
                return Reading.of(term.stat, collected[key])
            assert isinstance(term.stat, DistributionStat)
            if key not in distributions:
                exact = self.job.spec.exact
                distributions[key] = Sorted(collected[key], self._device) if exact else Sketched(collected[key])
            return Reading(term.stat.compute(distributions[key]), distributions[key].count > 0)

        def evaluate(stat: Expression) -> Reading:
            first, *rest = map(term, stat.terms)
            return first.over(rest[0]) if rest else first

        return {key: evaluate(stat) for key, stat in self.job.spec.plain_stats.items()}

    def _conclude(self, plain: Readings) -> Result:
        readings = {}
        for stat in self.job.spec.stats:
            key = stat.plain.key
            readings[stat.key] = self._histories[key].derive(stat.history, plain[key]) if stat.history else plain[key]
        for key, history in self._histories.items():
            history.push(plain[key])
        return Result(readings)


class ChannelTrack(Track):
    """A job whose stats are per-channel vectors."""

    def _measure(self, collected: Collected) -> Readings:
        readings = {}
        for (group, width), summary in collected[self.job.own_key].items():
            for stat in self.job.spec.stats:
                parts = [Reading.of(term.stat, summary) for term in stat.terms if isinstance(term.stat, Stat)]
                readings[group, width, stat.key] = parts[0].over(parts[1]) if parts[1:] else parts[0]
            readings[group, width, "alive"] = Reading((summary["absmax"] != 0).double(), summary["count"] > 0)
        return readings

    def _conclude(self, plain: Readings) -> Result:
        stats = [stat.key for stat in self.job.spec.stats]
        widths: dict[int, list[int]] = {}
        for group, width in sorted({key[:2] for key in plain}):
            widths.setdefault(group, []).append(width)

        tensors, digests = {}, []
        for group, name in enumerate(self.job.groups):
            seen = widths.get(group, [])
            for width in seen:
                vectors = {stat: plain[group, width, stat] for stat in stats}
                tensors[name if len(seen) == 1 else f"{name}@{width}"] = {
                    stat: value.where(known, torch.nan) for stat, (value, known) in vectors.items()
                }
            dead = [Reading(alive == 0, known) for alive, known in (plain[group, width, "alive"] for width in seen)]
            digests.append(digest([plain[group, width, stats[0]] for width in seen], dead, self._device))
        values, known = (torch.stack(parts, dim=1) for parts in zip(*digests, strict=True))
        return Result(dict(zip(digest_keys(stats[0]), map(Reading, values, known), strict=True)), tensors)


class FeatureTrack(Track):
    """A job that keeps whole tensors."""

    def report(self, collected: Collected) -> Result:
        features = collected[self.job.own_key].drain()
        return Result(tensors={self.job.groups[group]: tensors for group, tensors in features.items()})


def make_track(job: Job, period: str, device: torch.device) -> Track:
    return {"channels": ChannelTrack, "features": FeatureTrack}.get(job.spec.kind, Track)(job, period, device)
