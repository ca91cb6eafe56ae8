"""What percentiles and histograms cost, and that activation monitors cost nothing while idle and keep nothing."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from benchmarks.measure import DEVICE, Result, now, ratios, syncs_forbidden, target
from benchmarks.rig import (
    WARM_UP,
    BeforeStep,
    Tensors,
    fit,
    gpt2_small_shapes,
    monitoring,
    offline_wandb,
    on_gradients,
    race,
)
from benchmarks.rivals import WandbWatch

PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 100)
QUANTILES = [f"p{q}" for q in PERCENTILES]


class Calls(Tensors):
    """Calls each layer on one input and times it, since activations are reduced there and not in a callback."""

    def __init__(self, shape: tuple[int, ...], **layers: nn.Module) -> None:
        super().__init__([[(1,)]])
        self.x = torch.randn(shape, device=DEVICE)
        self.layers = nn.ModuleDict(layers)
        self.seconds: dict[str, list[float]] = {name: [] for name in layers}

    def training_step(self, *_: Any) -> Tensor:
        # Taking turns, so that neither layer always finds the caches cold.
        for name in sorted(self.seconds, reverse=self.global_step % 2 == 1):
            start = now()
            with syncs_forbidden():
                self.layers[name](self.x)
            self.seconds[name].append(now() - start)
        return super().training_step()

    def with_callback(self, layer: str, callback: list[float]) -> list[float]:
        return [a + b for a, b in zip(self.seconds[layer][WARM_UP:], callback, strict=True)]


class Trains(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.watched = mlp(width=16, depth=1)

    def training_step(self, batch: Tensor) -> Tensor:
        with syncs_forbidden():
            return self.watched(batch).square().mean()

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        with syncs_forbidden():
            loss.backward()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Census(Callback):
    """Counts what is alive after some steps. The size of the process would hide a leak in memory freed earlier."""

    def __init__(self, *steps: int) -> None:
        self._steps = steps
        self.tensor_bytes: list[int] = []
        self.objects: list[int] = []

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in self._steps:
            gc.collect()
            storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is Tensor)
            self.tensor_bytes.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
            self.objects.append(sys.getallocatedblocks())


def mlp(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())))


def watch(*stats: str, **fields: Any) -> dict[str, Any]:
    return {"source": "output", "stats": stats, "layers": r"watched\.\d", "group_by": "module", "every": 1, **fields}


def one_of_each_kind(**fields: Any) -> dict[str, Any]:
    return {
        "moments": watch("mean_ema", "absmax_zscore", source="input", **fields),
        "gradients": watch("rms", source="output_grad", **fields),
        "sketch": watch("p50", over="run", **fields),
        "channels": watch("absmax", channel_dim=-1, over="run", **fields),
        "features": watch("first8", "mean_tensor", over="run", **fields),
    }


def percentiles(backend: str) -> Iterator[Result]:
    module = Calls((4, 1024, 768), watched=nn.Sequential(nn.Identity()))
    levels = torch.tensor(PERCENTILES, device=DEVICE) / 100
    by_hand = BeforeStep(lambda _: torch.quantile(module.x, levels).tolist())
    seconds = race(module, {"torch": by_hand, "ours": monitoring({"m": watch(*QUANTILES)}, backend)}, steps=9)
    ours = module.with_callback("watched", seconds["ours"])
    yield Result("eleven percentiles of 3M elements", [1e3 * t for t in ours], "ms")
    yield Result("  faster than torch.quantile", ratios(seconds["torch"], ours), "x", at_least=target(cpu=25))


def histograms(backend: str) -> Iterator[Result]:
    groupings = ("block", "tensor")
    ours = {by: monitoring({by: on_gradients("histogram", group_by=by)}, backend) for by in groupings}
    with offline_wandb() as logger:
        seconds = race(Tensors(gpt2_small_shapes()), {"wandb": WandbWatch(), **ours}, steps=5, logger=logger)
    for by in groupings:
        yield Result(f"histograms of 124M gradients to W&B, per {by}", [1e3 * t for t in seconds[by]], "ms")
        yield Result("  faster than wandb.watch", ratios(seconds["wandb"], seconds[by]), "x", at_least=target(cpu=6))


def idle_steps(backend: str) -> Iterator[Result]:
    module = Calls((256, 256), watched=mlp(width=256, depth=12), plain=mlp(width=256, depth=12))
    monitors = one_of_each_kind(every=10**6) | {"gradients": None}  # these layers see no backward
    seconds = race(module, {"idle": monitoring(monitors, backend)}, steps=200)["idle"]
    watched, plain = module.with_callback("watched", seconds), module.seconds["plain"][WARM_UP:]
    yield Result("an idle step with four monitors on 24 layers", [1e6 * t for t in seconds], "us")
    yield Result("  with the forward, against an unwatched twin", ratios(watched, plain), "x", at_most=target(cpu=1.02))


def memory(backend: str) -> Iterator[Result]:
    first, last = 1_000, 10_000
    census = Census(first, last)
    monitors = one_of_each_kind(layers=r"watched\.0")
    fit(Trains(), [monitoring(monitors, backend), census], steps=last, data=torch.randn(8, 16))
    (bytes_before, bytes_after), (before, after) = census.tensor_bytes, census.objects
    yield Result(
        f"live tensors after {last:,} due steps, against {first:,}", [bytes_after / bytes_before], "x", at_most=1
    )
    yield Result("Python objects gained per step", [(after - before) / (last - first)], "", at_most=0.1)


def run(backend: str) -> Iterator[Result]:
    for benchmark in (memory, idle_steps, percentiles, histograms):
        yield from benchmark(backend)
