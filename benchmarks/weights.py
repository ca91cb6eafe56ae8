"""What watching the gradients of GPT-2 small costs."""

from collections.abc import Iterator
from typing import Any

from benchmarks.measure import MIB, Result, peak_memory, ratios
from benchmarks.rig import Tensors, fit, gpt2_small_shapes, monitoring, one_read, race
from monitorkit.stats.catalog import STATS

MOMENTS_AND_COUNTS = list(STATS)


def watch(*stats: str, **fields: Any) -> dict[str, Any]:
    return {"source": "grad", "stats": stats, "group_by": ["total", "block"], "every": 1, **fields}


def run() -> Iterator[Result]:
    module = Tensors(gpt2_small_shapes())
    three = watch("l2", "absmean", "absmax")
    seconds = race(
        module,
        {
            "read": one_read(),
            "l2": monitoring({"m": watch("l2")}),
            "three": monitoring({"m": three}),
            "ten": monitoring({f"m{i}": three for i in range(10)}),
            "all": monitoring({"m": watch(*MOMENTS_AND_COUNTS)}),
            "idle": monitoring({f"m{i}": watch("l2", every=10**6) for i in range(10)}),
        },
        steps=15,
    )
    yield Result("one read", [1e3 * t for t in seconds["read"]], "ms")
    yield Result("l2", ratios(seconds["l2"], seconds["read"]), "reads", at_most=1.3)
    yield Result("l2, absmean and absmax", ratios(seconds["three"], seconds["read"]), "reads", at_most=4)
    yield Result("all moment and count stats", ratios(seconds["all"], seconds["read"]), "reads", at_most=10)
    yield Result("ten monitors of those three, against one", ratios(seconds["ten"], seconds["three"]), "x", at_most=1.2)
    yield Result("an idle step with ten monitors", [1e6 * t for t in seconds["idle"]], "us", at_most=50)

    everything = monitoring({"m": watch(*MOMENTS_AND_COUNTS, "l3")})
    step, peaks = everything.on_before_optimizer_step, []
    everything.on_before_optimizer_step = lambda *args: peaks.append(peak_memory(lambda: step(*args)))  # type: ignore
    fit(module, [everything], steps=1)
    yield Result("scratch memory, all stats", [peak / MIB for peak in peaks], "MiB", at_most=64)
