"""Tracks whose results are vectors or whole tensors."""

from typing import Any

import torch
from torch import Tensor

from monitorkit.incidents.ring import RingTrack
from monitorkit.plan.job import Job, read_key
from monitorkit.runtime.measuring import Collected
from monitorkit.runtime.reports import Result
from monitorkit.runtime.track import Track
from monitorkit.stats.catalog import Stat, digest_keys
from monitorkit.stats.channels import digest
from monitorkit.stats.reading import Reading


class ChannelTrack(Track):
    """A job whose stats are per-channel vectors."""

    def _measure(self, collected: Collected) -> dict[Any, Any]:
        readings = {}
        for stat in self.job.spec.stats:
            found = collected[read_key(self.job.spec, stat.terms[0])]
            for (group, width), summary in found.items():
                if (group, 0) in found:  # a layer of the group could not be read
                    continue
                parts = [Reading.of(term.stat, summary) for term in stat.terms if isinstance(term.stat, Stat)]
                readings[group, width, stat.key] = parts[0].over(parts[1]) if parts[1:] else parts[0]
                readings[group, width, "alive"] = Reading((summary["absmax"] != 0).double(), summary["count"] > 0)
        return readings

    def _conclude(self, plain: dict[Any, Any]) -> Result:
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

    def state(self, pooled: Collected | None = None) -> dict[str, Any]:
        """Features are too large for a checkpoint."""
        return {}

    def report(self, collected: Collected, step: int, overflowed: Tensor | None = None) -> Result:
        features = collected[self.job.own_key].drain()
        return Result(tensors={self.job.groups[group]: tensors for group, tensors in features.items()})


def make_track(job: Job, period: str, device: torch.device) -> Track:
    if "ring" in job.spec.to:
        return RingTrack(job, period, device)
    return {"channels": ChannelTrack, "features": FeatureTrack}.get(job.spec.kind, Track)(job, period, device)
