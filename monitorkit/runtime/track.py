"""What one job remembers between readings, and how what was collected for it becomes a result."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.registry import KINDS
from monitorkit.config.expression import Expression, Term
from monitorkit.config.rule import RuleSpec
from monitorkit.plan.job import BLAME, Job, read_key
from monitorkit.rules.rule import Rule, Verdict
from monitorkit.sources.catalog import SOURCES
from monitorkit.stats.catalog import DistributionStat, Fact, Stat, size_degree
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
        suspect: The index, among the job's `suspects`, of the layer that adds most to the tested total.
    """

    readings: dict[str, Reading] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    verdict: Verdict | None = None
    suspect: Tensor | None = None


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
        self.once_per_step = job.hook.stage == "train" and job.hook.clock == "step"
        self._rule = self._make_rule(job.spec.rule) if job.spec.rule else None

    def _make_rule(self, spec: RuleSpec) -> Rule:
        stat = self.job.spec.expression(spec.stat)
        if stat is None:  # a digest of channels
            return Rule(spec, self.job.groups, None, None, 1, self._device)
        history = self._histories[stat.plain.key] if stat.history in ("ratio", "zscore") else None
        return Rule(spec, self.job.groups, history, stat.history, size_degree(stat.terms[0].stat.name), self._device)

    def has_read(self, n: int) -> bool:
        """A guard of parameters has never read enough: a module may step one optimizer several times in a batch."""
        guards_each_step = self.job.spec.changes_step and self.job.hook.per_optimizer and not self.job.hook.opens_window
        is_repeatable = guards_each_step and SOURCES[self.job.spec.source].layers == "parameter"
        return self.once_per_step and self.last_read == n and not is_repeatable

    def report(self, collected: Collected, step: int, overflowed: Tensor | None = None) -> Result:
        result = self._decide(self._measure(collected), step, overflowed)
        if BLAME in collected:
            summary = collected[BLAME]
            sizes = torch.stack([summary[field] for field in self.job.reads[BLAME].fields if field != "count"]).sum(0)
            result.suspect = sizes.nan_to_num(torch.inf).where(summary["count"] > 0, -1.0).argmax()
        return result

    def _decide(self, plain: Readings, step: int, overflowed: Tensor | None) -> Result:
        result = self._conclude(plain)
        if (rule := self._rule) is not None:
            tested, stat = result.readings[rule.spec.stat], self.job.spec.expression(rule.spec.stat)
            result.verdict = rule.judge(tested, plain[stat.plain.key] if stat else tested, step, overflowed)
        for key, history in self._histories.items():
            if rule is None or history is not rule.history:
                history.push(plain[key])
        return result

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

    def close_period(self, step: int) -> Result | None:
        pooled, sums, self._pooled, self._sums = self._pooled, self._sums, {}, {}
        if sums:
            means = {key: Reading(total / count, count > 0) for key, (total, count) in sums.items()}
            return self._decide(means, step, None)
        return self.report(pooled, step) if pooled else None

    def state(self) -> dict[str, Any]:
        """Empty for a job that remembers nothing."""
        state: dict[str, Any] = {}
        if self._histories:
            state["histories"] = {key: history.state() for key, history in self._histories.items()}
        if self._rule is not None:
            state["rule"] = {"stat": self._rule.spec.stat, **self._rule.state()}
        if self._pooled or self._sums:
            state["open"] = {"pooling": self._pooling(), "pooled": self._pooled, "sums": self._sums}
        return state

    def restore(self, state: dict[str, Any]) -> None:
        """Takes over the parts of a saved state that still apply."""
        for key, saved in state.get("histories", {}).items():
            if key in self._histories:
                self._histories[key].restore(saved)
        if self._rule is not None and state.get("rule", {}).get("stat") == self._rule.spec.stat:
            self._rule.restore(state["rule"])
        if "open" in state and state["open"]["pooling"] == self._pooling():
            self._pooled, self._sums = state["open"]["pooled"], state["open"]["sums"]

    def _pooling(self) -> list[object]:
        return [self.period, self.job.spec.reduce, list(self.job.spec.plain_stats), list(self.job.reads)]

    def _measure(self, collected: Collected) -> Readings:
        """Each stat without its history."""
        distributions: dict[str, Distribution] = {}

        def term(term: Term) -> Reading:
            key = read_key(self.job.spec, term)
            if isinstance(term.stat, Stat):
                return Reading.of(term.stat, collected[key])
            if isinstance(term.stat, Fact):
                summary = collected[key][term.stat.name]
                return Reading(summary["mean"], summary["count"] > 0)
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
        return Result(readings)
