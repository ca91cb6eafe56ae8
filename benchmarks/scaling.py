"""The host's share of the work, on tensors too small to matter, and how it grows with their number."""

import gc
import statistics
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks.measure import Result, host_time
from benchmarks.rig import Tensors, monitoring, on_gradients, race
from monitorkit.config.parse import parse_config
from monitorkit.engine.preflight import checked_plan
from monitorkit.hooks import STAGES
from monitorkit.loop import Loop
from monitorkit.sources.base import Sources

STEPS = {300: 200, 3_000: 30, 30_000: 7}  # by the number of tensors
BLOCK = [(8,)] * 12
MONITORS = {"grad_norm": on_gradients("l2")}
MAX_KEYS = 10_000


def growth(title: str, seconds: Mapping[int, list[float]], smallest_at_most: float | None = None) -> Iterator[Result]:
    small, medium, large = seconds
    for size, times in seconds.items():
        limit = smallest_at_most if size == small else None
        yield Result(f"{title}, {size:,} tensors", [1e3 * t for t in times], "ms", at_most=limit)
    linear = statistics.median(seconds[medium]) * large / medium
    yield Result(f"  per tensor, {large:,} against {medium:,}", [t / linear for t in seconds[large]], "x", at_most=2)


def run(backend: str) -> Iterator[Result]:
    config = parse_config(MONITORS, {"backend": backend, "max_keys": MAX_KEYS})
    stepping, compiling = {}, {}
    for size, steps in STEPS.items():
        module = Tensors([BLOCK] * (size // len(BLOCK)))
        gc.freeze()  # or a full collection, whose cost is that of the imported libraries, would pass for the plan's
        compiling[size] = [host_time(partial(checked_plan, config, Sources(Loop(module)), STAGES)) for _ in range(5)]
        gc.unfreeze()
        ours = monitoring(MONITORS, backend, max_keys=MAX_KEYS)
        stepping[size] = race(module, {"ours": ours}, steps, clock=host_time)["ours"]
    yield from growth("host time of a due step", stepping, smallest_at_most=1)
    yield from growth("compiling the plan", compiling)
