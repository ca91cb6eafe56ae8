"""A stat's value for each group, on the device."""

from typing import NamedTuple

from torch import Tensor

from monitorkit.stats.catalog import Stat
from monitorkit.stats.summary import Summary


class Reading(NamedTuple):
    """NaN is a value that users must see, so what is unavailable is marked apart, in `known`."""

    value: Tensor
    known: Tensor

    @classmethod
    def of(cls, stat: Stat, summary: Summary) -> "Reading":
        return cls(stat.compute(summary), stat.defined(summary))

    def over(self, other: "Reading") -> "Reading":
        return Reading(self.value / other.value, self.known & other.known & (other.value != 0))
