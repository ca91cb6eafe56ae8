"""Seeded properties of the merge: however the elements are cut up and regrouped, the stats are those of the whole."""

import math
import random

import pytest
import torch

from monitorkit.devices import CPU
from monitorkit.stats.catalog import STATS, find_stat
from monitorkit.stats.summary import Reading, Segments, can_rescale, combine, empty, rescale
from tests.support import reference
from tests.support.kernels import summarize

ALL = [*STATS.values(), find_stat("l3"), find_stat("l25")]
FIELDS = sorted({"count", *(field for stat in ALL for field in stat.needs)})


def random_parts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    scale = 10 ** rng.uniform(-25, 25)
    offset = rng.choice([0, 1e3])
    parts = [
        (torch.randn(rng.choice([0, 1, 2, 50, 5000])) * rng.choice([0, 1, 30]) + offset + rng.gauss(0, 1)) * scale
        for _ in range(rng.randint(2, 8))
    ]
    if seed % 5 == 0:
        parts.append(torch.tensor([scale, rng.choice([math.nan, math.inf, -math.inf])]))
    return rng, parts


def assert_describes(summary, row, tensors, stats=ALL):
    for stat in stats:
        value, known = Reading.of(stat, summary)
        expected = reference.expect(stat.name, *tensors) if tensors else None
        assert (value[row].item() if known[row] else None) == expected, stat.name


@pytest.mark.parametrize("seed", range(40))
def test_a_group_is_the_concatenation_of_its_members(seed):
    rng, parts = random_parts(seed)
    groups = [rng.sample(range(len(parts)), rng.randint(0, len(parts))) for _ in range(4)]
    pooled = Segments(groups, CPU).pool(summarize(parts, FIELDS, CPU), FIELDS)
    for row, group in enumerate(groups):
        assert_describes(pooled, row, [parts[i] for i in group])


@pytest.mark.parametrize("seed", range(40))
def test_order_and_bracketing_do_not_matter(seed):
    rng, parts = random_parts(seed)
    pending = [summarize([part], FIELDS, CPU) for part in parts] + [empty(FIELDS, (1,), CPU)]
    while len(pending) > 1:
        rng.shuffle(pending)
        pending.append(combine([pending.pop(), pending.pop()]))
    assert_describes(pending[0], 0, parts)


@pytest.mark.parametrize("seed", range(10))
def test_rescaling_a_summary_is_rescaling_the_tensor(seed):
    whole = torch.cat(random_parts(seed)[1])
    factor = torch.tensor(2.0**-12, dtype=torch.float64)
    scalable = [stat for stat in ALL if all(map(can_rescale, stat.needs))]
    assert_describes(rescale(summarize([whole], FIELDS, CPU), factor), 0, [whole.double() * factor], scalable)
