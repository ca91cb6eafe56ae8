"""What must hold for any input, searched for by Hypothesis from a fixed seed."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from monitorkit.config.rule import RuleSpec
from monitorkit.devices import CPU
from monitorkit.kernels.backend import Backend
from monitorkit.rules.rule import Rule
from monitorkit.stats.catalog import STATS, find_stat
from monitorkit.stats.distribution import BUCKETS, Sketched
from monitorkit.stats.history import History
from monitorkit.stats.summary import Reading, combine, finish, peaks, terms
from tests.support import reference
from tests.support.kernels import fields_of, summarize

seeded = settings(derandomize=True, database=None, max_examples=60, deadline=None)

ALL = [*STATS.values(), find_stat("l3"), find_stat("l25")]
FIELDS = fields_of(ALL)


def tensors(min_size=0, **elements):
    return arrays(np.float32, st.integers(min_size, 40), elements=st.floats(width=32, **elements)).map(torch.tensor)


def assert_describes(summary, *parts):
    for stat in ALL:
        value, known = Reading.of(stat, summary)
        assert (value.item() if known else None) == reference.expect(stat.name, *parts), stat.name


@seeded
@given(tensors(), tensors(), tensors())
def test_the_merge_is_associative_and_equals_the_concatenation(a, b, c):
    x, y, z = (summarize([part], FIELDS) for part in (a, b, c))
    assert_describes(combine([combine([x, y]), z]), a, b, c)
    assert_describes(combine([x, combine([y, z])]), a, b, c)


@seeded
@given(tensors(), st.lists(st.integers(0, 40), max_size=5))
def test_sharding_changes_nothing(whole, cuts):
    """The ranks meet in a maximum and then a sum, as in two all-reduces. Shards may be uneven or empty."""
    shards = [summarize([shard], FIELDS) for shard in whole.tensor_split(sorted(cuts))]

    def all_reduce(summaries, op):
        return {field: op(torch.stack([summary[field] for summary in summaries]), 0) for field in summaries[0]}

    peak = all_reduce([peaks(shard) for shard in shards], torch.amax)
    assert_describes(finish(peak, all_reduce([terms(shard, peak) for shard in shards], torch.sum)), whole)


@seeded
@given(st.lists(tensors(1, allow_subnormal=False), min_size=1, max_size=3), st.integers(0, 1000))
def test_a_sketched_percentile_is_within_one_percent(parts, permille):
    sketch = torch.zeros(BUCKETS, dtype=torch.int64)
    Backend().add_to_sketch(sketch, parts)
    summary = summarize([torch.cat(parts)], ("count", "finite_max", "finite_min"), CPU)
    distribution = Sketched(summary | {"sketch": sketch[None]})
    found = distribution.percentile(permille / 10).item() if distribution.count else None
    assert found == reference.expect(f"p{permille / 10:g}", *parts)


def through_a_checkpoint(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


PEAKS = st.sampled_from([None, 3])
READINGS = st.lists(st.floats(0.5, 2) | st.sampled_from([0.0, 30.0, 1e6, math.nan, math.inf]), max_size=60)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded
@given(READINGS, st.integers(0, 60), st.sampled_from(["ratio", "zscore"]), st.integers(1, 12), st.integers(1, 2), PEAKS)
def test_a_rule_that_is_saved_and_restored_decides_as_one_that_is_not(values, cut, kind, window, patience, peak):
    spec = RuleSpec("l2", ("skip_step",), above=3, above_peak=peak, patience=patience, max_consecutive=3)

    def fresh():
        history = History(1, window)
        return history, Rule(spec, ("total",), history, kind, 1)

    def outcomes(restore_at):
        (history, rule), found = fresh(), []
        for step, value in enumerate(values):
            if step == restore_at:
                states = through_a_checkpoint([history.state_dict(), rule.state_dict()])
                history, rule = fresh()
                history.load_state_dict(states[0])
                rule.load_state_dict(states[1])
            plain = Reading(np.array([value]), np.array([True]))
            tested = history.derive(kind, plain)
            found.append((tested, rule.update(plain, tested, rule.test(plain, step, None, tested), step), rule.firings))
        return repr(found)

    assert outcomes(cut) == outcomes(None)
