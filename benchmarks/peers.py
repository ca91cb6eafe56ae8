"""monitorkit beside each peer, on that peer's own job: from the gradients of GPT-2 small to an offline W&B run."""

from collections.abc import Iterator

from lightning.pytorch import Callback

from benchmarks.footprint import footprints
from benchmarks.measure import MIB, Result, ratios
from benchmarks.rig import Tensors, gpt2_small_shapes, monitoring, offline_wandb, one_read, race
from benchmarks.rivals import PEERS

STEPS = 21


def contenders(backend: str) -> dict[str, Callback]:
    callbacks = {}
    for i, peer in enumerate(PEERS):
        if peer.is_installed:
            callbacks[peer.name] = peer.callback(1)
            callbacks[f"ours for {peer.name}"] = monitoring({f"m{i}": peer.monitor}, backend)
    return callbacks


def run(backend: str) -> Iterator[Result]:
    module = Tensors(gpt2_small_shapes())
    with offline_wandb() as logger:
        seconds = race(
            module, {"read": one_read(), **contenders(backend)}, steps=STEPS, logger=logger, log_every_n_steps=1
        )
        costs = footprints(module, contenders(backend), logger=logger, log_every_n_steps=1)

    def figures(title: str, name: str) -> Iterator[Result]:
        yield Result(title, ratios(seconds[name], seconds["read"]), "reads")
        yield Result("    ops launched", [costs[name].ops], "")
        yield Result("    host reads", [costs[name].host_reads], "")
        yield Result("    peak extra memory", [costs[name].peak_bytes / MIB], "MiB")

    yield Result("one read", [1e3 * t for t in seconds["read"]], "ms")
    for peer in PEERS:
        if not peer.is_installed:
            yield Result(peer.name, [], "not installed")
            continue
        ours = f"ours for {peer.name}"
        yield from figures(peer.name, peer.name)
        yield from figures(f"  monitorkit: {', '.join(peer.monitor['stats'])}", ours)
        yield Result("    time against the peer's", ratios(seconds[ours], seconds[peer.name]), "x", at_most=1)
