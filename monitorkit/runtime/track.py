"""What one job remembers between readings, and how its summaries become stats."""

from monitorkit.config.expression import Expression
from monitorkit.plan.job import Job
from monitorkit.stats.reading import Reading
from monitorkit.stats.summary import Summary, combine

Summaries = dict[str, Summary]  # by source
Readings = dict[str, Reading]  # by the stat's key


class Track:
    """
    Attributes:
        period: What one report covers: a `step`, an `epoch` or the `run`.
        last_read: The `n` of the last reading. LBFGS and accumulation call a hook several times for one `n`.
    """

    def __init__(self, job: Job, period: str) -> None:
        self.job = job
        self.period = period
        self.last_read: int | None = None
        self._pooled: Summaries = {}

    def measure(self, summaries: Summaries) -> Readings:
        return {stat.key: self._evaluate(stat, summaries) for stat in self.job.spec.stats}

    def _evaluate(self, stat: Expression, summaries: Summaries) -> Reading:
        first, *rest = (Reading.of(term.stat, summaries[term.source or self.job.spec.source]) for term in stat.terms)
        return first.over(rest[0]) if rest else first

    def pool(self, summaries: Summaries) -> None:
        """Adds a reading to the open period."""
        if self.job.spec.reduce == "mean":
            # A sum and a count merge like any summary.
            summaries = {
                key: {"sum": reading.value.where(reading.known, 0.0), "count": reading.known.double()}
                for key, reading in self.measure(summaries).items()
            }
        if self._pooled:
            summaries = {key: combine([self._pooled[key], summary]) for key, summary in summaries.items()}
        self._pooled = summaries

    def close_period(self) -> Readings | None:
        pooled, self._pooled = self._pooled, {}
        if not pooled:
            return None
        if self.job.spec.reduce == "mean":
            return {key: Reading(s["sum"] / s["count"], s["count"] > 0) for key, s in pooled.items()}
        return self.measure(pooled)
