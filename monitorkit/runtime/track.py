"""What one job remembers between readings, and how what was collected for it becomes a result."""

from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.registry import KINDS
from monitorkit.config.functions import UserStat
from monitorkit.config.rule import RuleSpec
from monitorkit.plan.job import BLAME, RANK, Job
from monitorkit.rules.rule import Rule
from monitorkit.runtime.measuring import Collected, Column, measure
from monitorkit.runtime.reports import Result
from monitorkit.sources.catalog import SOURCES
from monitorkit.stats.catalog import size_degree
from monitorkit.stats.history import History
from monitorkit.stats.reading import Reading

Columns = dict[Any, Column]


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
        self.is_open = False
        self.pooled: Collected = {}
        self._sums: dict[Any, tuple[Tensor, Tensor]] = {}  # the sum and the number of the readings, for `reduce: mean`
        self._histories: dict[str, History] = {}
        self._rule = self._make_rule(job.spec.rule) if job.spec.rule else None

    def _make_rule(self, spec: RuleSpec) -> Rule:
        stat = self.job.spec.tested
        if stat is None:  # a digest of channels
            return Rule(spec, self.job.groups, None, None, 1, self._device)
        history = self._history(stat.plain.key) if stat.history in ("ratio", "zscore") else None
        return Rule(spec, self.job.groups, history, stat.history, size_degree(stat.terms[0].stat.name), self._device)

    def has_read(self, n: int) -> bool:
        """A guard of parameters has never read enough: a module may step one optimizer several times in a batch."""
        guards_each_step = self.job.spec.changes_step and self.job.hook.per_optimizer and not self.job.hook.opens_window
        is_repeatable = guards_each_step and SOURCES[self.job.spec.source].layers == "parameter"
        return self.job.hook.in_training_batch and self.last_read == n and not is_repeatable

    def report(self, collected: Collected, step: int, overflowed: Tensor | None = None) -> Result:
        result = self._decide(self._measure(collected), step, overflowed)
        result.rank = collected.get(RANK)
        if BLAME in collected:
            summary = collected[BLAME]
            sizes = torch.stack([summary[field] for field in self.job.reads[BLAME].fields if field != "count"]).sum(0)
            result.suspect = sizes.nan_to_num(torch.inf).where(summary["count"] > 0, -1.0).argmax()
        return result

    def _decide(self, plain: Columns, step: int, overflowed: Tensor | None) -> Result:
        result = self._conclude(plain)
        if (rule := self._rule) is not None:
            stat = self.job.spec.tested
            if stat and isinstance(stat.stat, UserStat) and stat.plain.key not in plain:
                name = stat.stat.function.name
                if others := [key for key in plain if key.partition(".")[0] == name]:
                    raise ValueError(f"the rule tests {stat.plain.key}, but the function returned {', '.join(others)}")
            tested = self._numbers(result.columns.get(rule.spec.stat))
            base = self._numbers(plain.get(stat.plain.key)) if stat else tested
            result.verdict = rule.judge(tested, base, step, overflowed)
        for key, history in self._histories.items():
            if (rule is None or history is not rule.history) and isinstance(reading := plain.get(key), Reading):
                history.push(reading)
        return result

    def _numbers(self, column: Column | None) -> Reading:
        """A user's function may return nothing, or text, which gives a rule nothing to test."""
        if isinstance(column, Reading):
            return column
        zeros = torch.zeros(len(self.job.groups), dtype=torch.float64, device=self._device)
        return Reading(zeros, zeros.bool())

    @property
    def pools_locally(self) -> bool:
        """Pooled summaries can wait for the end of the period to meet the other ranks'; a mean of readings cannot."""
        return self.period != "step" and (self.job.spec.reduce == "pool" or self.job.hook.in_evaluation_batch)

    def pool(self, collected: Collected) -> None:
        """Adds a reading to the open period."""
        self.is_open = True
        if self.job.spec.reduce == "mean" and not (self.job.exchanged and self.job.hook.in_evaluation_batch):
            for key, column in self._measure(collected).items():
                value, known = self._numbers(column)
                total, count = self._sums.get(key, (0.0, 0))
                self._sums[key] = total + value.where(known, 0.0), count + known.long()
        elif self.pooled:
            pools = {key: KINDS[read.probe.kind].pool for key, read in self.job.reads.items()}
            self.pooled = {key: pool(self.pooled[key], collected[key]) for key, pool in pools.items()}
        else:
            self.pooled = collected

    def close_period(self, step: int) -> Result | None:
        pooled, sums, self.pooled, self._sums, self.is_open = self.pooled, self._sums, {}, {}, False
        if sums:
            means: Columns = {key: Reading(total / count, count > 0) for key, (total, count) in sums.items()}
            return self._decide(means, step, None)
        return self.report(pooled, step) if pooled else None

    def state(self, pooled: Collected | None = None) -> dict[str, Any]:
        """Empty for a job that remembers nothing.

        Args:
            pooled: For a job that is pooled across ranks, the open period of them all. This rank's alone is not saved.
        """
        state: dict[str, Any] = {}
        if self._histories:
            state["histories"] = {key: history.state() for key, history in self._histories.items()}
        if self._rule is not None:
            state["rule"] = {"stat": self._rule.spec.stat, **self._rule.state()}
        pooled = pooled if self.job.exchanged else self.pooled
        if pooled or self._sums:
            state["open"] = {"pooling": self._pooling(), "pooled": pooled or {}, "sums": self._sums}
        return state

    def restore(self, state: dict[str, Any], is_first_rank: bool) -> None:
        """Takes over the parts of a saved state that still apply."""
        wanted = [stat.plain.key for stat in self.job.spec.stats if stat.history]
        for key, saved in state.get("histories", {}).items():
            if key in wanted or key.partition(".")[0] in wanted:
                self._history(key).restore(saved)
        if self._rule is not None and state.get("rule", {}).get("stat") == self._rule.spec.stat:
            self._rule.restore(state["rule"])
        if "open" in state and state["open"]["pooling"] == self._pooling():
            self.is_open, self._sums = True, state["open"]["sums"]
            if is_first_rank or not self.job.exchanged:
                self.pooled = state["open"]["pooled"]

    def _pooling(self) -> list[object]:
        return [self.period, self.job.spec.reduce, list(self.job.spec.plain_stats), list(self.job.reads)]

    def _measure(self, collected: Collected) -> Columns:
        return measure(self.job, collected, self._device)

    def _history(self, key: str) -> History:
        if key not in self._histories:
            self._histories[key] = History(len(self.job.groups), self.job.spec.window, self._device)
        return self._histories[key]

    def _conclude(self, plain: Columns) -> Result:
        columns = {}
        for stat in self.job.spec.measured:
            # A user's function may return several named values.
            keys = [stat.plain.key]
            if isinstance(stat.stat, UserStat):
                keys = [key for key in plain if f"{key}.".startswith(f"{stat.plain.key}.")]
            for key in filter(plain.__contains__, keys):
                if not stat.history:
                    columns[key] = plain[key]
                elif isinstance(reading := plain[key], Reading):
                    columns[f"{key}_{stat.history}"] = self._history(key).derive(stat.history, reading)
        return Result(columns)
