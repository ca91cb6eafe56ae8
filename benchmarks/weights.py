"""What watching the gradients of GPT-2 small costs."""

from collections.abc import Iterator

from benchmarks.footprint import footprints
from benchmarks.measure import MIB, Result, device_time, host_time, ratios, target
from benchmarks.rig import Tensors, gpt2_small_shapes, monitoring, on_gradients, one_read, race
from monitorkit.stats.catalog import STATS

MOMENTS_AND_COUNTS = list(STATS)
WITHOUT_RANGE_SHARES = [stat for stat in STATS if not stat.startswith(("underflow_", "overflow_"))]
THREE = "l2, absmean and absmax"

# The stats of each row, and the most reads that they may take.
ROWS = {
    "l2": (["l2"], target(cpu=1.3, gpu=1.25)),
    THREE: (["l2", "absmean", "absmax"], target(cpu=4, gpu=1.25)),
    "all moment and count stats": (MOMENTS_AND_COUNTS, target(cpu=10, gpu=1.25)),
    "  without the underflow and overflow shares": (WITHOUT_RANGE_SHARES, target(cpu=10, gpu=1.25)),
    "  with the sketch": ([*MOMENTS_AND_COUNTS, "p50"], target(gpu=3)),
}


def run(backend: str) -> Iterator[Result]:
    module = Tensors(gpt2_small_shapes())
    ours = {name: monitoring({"m": on_gradients(*stats)}, backend) for name, (stats, _) in ROWS.items()}
    ten = monitoring({f"m{i}": on_gradients(*ROWS[THREE][0]) for i in range(10)}, backend)
    seconds = race(module, {"read": one_read(), **ours, "ten": ten}, steps=21, clock=device_time)
    yield Result("one read", [1e3 * t for t in seconds["read"]], "ms")
    for name, (_, limit) in ROWS.items():
        yield Result(name, ratios(seconds[name], seconds["read"]), "reads", at_most=limit)
    against_one = ratios(seconds["ten"], seconds[THREE])
    yield Result(f"ten monitors of {THREE}, against one", against_one, "x", at_most=target(cpu=1.2))

    # A read leaves the caches as cold as the step of a large model on the CPU does.
    for caches, others in {"warm": {}, "cold": {"read": one_read()}}.items():
        idle = monitoring({f"m{i}": on_gradients("l2", every=10**6) for i in range(10)}, backend)
        idling = race(module, others | {"idle": idle}, steps=50, clock=host_time)["idle"]
        title = f"an idle step with ten monitors, {caches} caches"
        yield Result(title, [1e6 * t for t in idling], "us", at_most=target(cpu=50))

    everything = monitoring({"m": on_gradients(*MOMENTS_AND_COUNTS, "l3")}, backend)
    peak = footprints(module, {"all": everything})["all"].peak_bytes
    yield Result("scratch memory, all stats", [peak / MIB], "MiB", at_most=target(cpu=64))
