"""What a due step asks of an accelerator: launches, bytes, host reads and host time. Needs no GPU.

The counts come from the tests' simulated device. Host time comes from a model so narrow that its step is all
overhead, on CPU tensors that are sent down the accelerator's route.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from benchmarks.measure import MIB, Result, now, ratios
from benchmarks.rig import WARM_UP, fit, preset
from recipes.gpt import GPT
from tests.support import simulated

_ROUNDS, _TIMED_STEPS = 9, 15


class Shape(NamedTuple):
    name: str
    vocabulary: int
    width: int
    heads: int
    batch: int
    tokens: int


NARROW = Shape("narrow", vocabulary=256, width=64, heads=4, batch=2, tokens=16)
SMALL = Shape("GPT-2 small", vocabulary=50257, width=768, heads=12, batch=8, tokens=1024)


class Case(NamedTuple):
    """A preset or a monitor, with its targets."""

    name: str
    monitors: str = ""
    is_fused: bool = False
    narrow_launches: int | None = None
    small_launches: int | None = None
    host_time: float | None = None

    def callback(self) -> Callback:
        overrides = ["monitorkit.every=1", *([f"+monitors=[{self.monitors}]"] if self.monitors else [])]
        name = "base" if self.monitors else self.name.partition(",")[0]
        armed = ["monitors.skip_spikes.when.after=0"] if name == "guarded" else []
        spectra = ["monitors.weight_spectra.every=1"] if self.monitors == "weight_spectra" else []
        return preset(name, "torch", *overrides, *armed, *spectra)


CASES = (
    Case("health", narrow_launches=12, host_time=0.08),
    Case("guarded", narrow_launches=40, host_time=0.08),
    Case("guarded, fused optimizer", is_fused=True, narrow_launches=80),
    Case("stability", narrow_launches=400, host_time=1.0),
    Case("flight_recorder", narrow_launches=450, host_time=0.8),
    Case("autopsy"),
    Case("finetune"),
    Case("calibration"),
    Case("weight_spectra", "weight_spectra"),
    Case("weight_stats", "weight_stats", small_launches=600),
    Case("histograms", "histograms", small_launches=900),
    Case("attention", "attention_logits,attention_entropy", small_launches=1000),
)


class GPT2(GPT):
    """Twelve blocks and a tied head: 148 tensors. At this rate no guard saves work by skipping a step."""

    def __init__(self, shape: Shape, is_fused: bool) -> None:
        super().__init__(shape.tokens, shape.width, 12, shape.heads, lr=1e-6, weight_decay=0.1, warmup_steps=0)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        self.transformer.wte = nn.Embedding(shape.vocabulary, shape.width)
        self.transformer.wte.weight = self.lm_head.weight
        self._kernels = {"fused": True} if is_fused else {"foreach": True}

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.loss(batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, **self._kernels)  # type: ignore[arg-type]


class Experts(nn.Module):
    """Fused, as Hugging Face's are."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.up, self.down = (nn.Parameter(0.02 * torch.randn(experts, width, width)) for _ in range(2))


class Mixture(nn.Module):
    """Dense, since only the monitors' work is counted."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.gate, self.experts, self.top_k = nn.Linear(width, experts), Experts(width, experts), 2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.einsum("bte,bti,eij,ejk->btk", self.gate(x).softmax(-1), x, self.experts.up, self.experts.down)


def mixture_of_experts(experts: int) -> GPT2:
    model = GPT2(NARROW, is_fused=False)
    for block in model.transformer.h:
        block.mlp = Mixture(NARROW.width, experts)
    return model


def _tokens(shape: Shape) -> torch.Tensor:
    return torch.randint(shape.vocabulary, (shape.batch, shape.tokens + 1))


def counts(shape: Shape, model: Callable[[], GPT2], *callbacks: Callback) -> dict[str, int]:
    """Those of a step after the warm-up, in which programs are compiled and the optimizer makes its state."""
    meter = simulated.Meter()
    with simulated.simulation(hollow=shape is SMALL):
        fit(model(), [meter, *callbacks], WARM_UP + 2, _tokens(shape), **simulated.on_device())
    return {what: meter.by_batch(what)[WARM_UP] for what in ("launches", "bytes_read", "uploads", "host_reads")}


class _Laps(Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.starts.append(now())


def step_time(*callbacks: Callback) -> float:
    """The median seconds of the narrow model's step.

    Bare and watched steps need runs of their own: a guard also works in steps in which none of its hooks is called.
    """
    laps, threads = _Laps(), torch.get_num_threads()
    torch.set_num_threads(1)
    with simulated.accelerator_route():
        fit(GPT2(NARROW, False), [laps, *callbacks], 2 * _TIMED_STEPS, _tokens(NARROW), accelerator="cpu")
    torch.set_num_threads(threads)
    return statistics.median(end - start for start, end in pairwise(laps.starts[_TIMED_STEPS:]))


def run(backend: str) -> Iterator[Result]:
    if backend != "torch" or not simulated.IS_AVAILABLE:
        yield Result("counts", [], "need the torch backend and torch 2.10")
        return
    for shape in (NARROW, SMALL):
        bare = {is_fused: counts(shape, partial(GPT2, shape, is_fused)) for is_fused in (False, True)}
        yield Result(f"{shape.name}: the bare step", [bare[False]["launches"]], "launches")
        for case in CASES:
            total = counts(shape, partial(GPT2, shape, case.is_fused), case.callback())
            added = {what: count - bare[case.is_fused][what] for what, count in total.items()}
            limit = case.narrow_launches if shape is NARROW else case.small_launches
            yield Result(f"{shape.name}: {case.name}", [added["launches"]], "launches", at_most=limit)
            if shape is SMALL:
                yield Result("", [added["bytes_read"] / MIB], "MiB read")
                yield Result("", [added["uploads"]], "uploads")
                yield Result("", [added["host_reads"]], "host reads")

    for experts in (8, 128):
        model = partial(mixture_of_experts, experts)
        ours = counts(NARROW, model, preset("moe", "torch", "monitorkit.every=1", "monitors.dead_experts.every=1"))
        launches = (ours["launches"] - counts(NARROW, model)["launches"]) / 12
        yield Result(f"narrow, {experts} experts: moe", [launches], "a router", at_most=12)
    for case in (case for case in CASES if not case.monitors and not case.is_fused):
        plain, watched = zip(*((step_time(), step_time(case.callback())) for _ in range(_ROUNDS)), strict=True)
        name = f"host time over the bare step's {1e3 * statistics.median(plain):.0f} ms: {case.name}"
        yield Result(name, [ratio - 1 for ratio in ratios(watched, plain)], "", at_most=case.host_time)
