"""How much longer monitors make the steps of training GPT-2 small, in a Trainer that logs to an offline W&B run."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from benchmarks.measure import DEVICE, ON_GPU, Result, now, ratios, target
from benchmarks.rig import WARM_UP, fit, offline_wandb, preset, race
from benchmarks.rivals import PEERS
from recipes.gpt import GPT

VOCABULARY, WIDTH, DEPTH = 50257, 768, 12
BATCH, TOKENS = (8, 1024) if ON_GPU else (1, 256)
PRECISION = "bf16-mixed" if ON_GPU else "32-true"
LAP = 10  # steps; monitors at the default frequency are due once in each lap
HEALTH, GUARDED = f"health, every {LAP} steps", "guarded, every step"

RECORDER = "flight_recorder, every step"

Contenders = Mapping[str, Callable[[], Callback]]
Seconds = list[float]


class GPT2(GPT):
    """The recipes' model with GPT-2's vocabulary and tied head. Notes the time between laps."""

    def __init__(self) -> None:
        # At this rate the gradients hardly change, so no guard saves time by skipping a step.
        super().__init__(context=1024, width=WIDTH, depth=DEPTH, heads=12, lr=1e-6, weight_decay=0.1, warmup_steps=0)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.transformer.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.transformer.wte.weight = self.lm_head.weight
        self._marks: Seconds = []

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=self.weight_decay, fused=True)

    def on_train_start(self) -> None:
        self._marks = []

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step % LAP == WARM_UP:
            self._marks.append(now())

    @property
    def laps(self) -> Seconds:
        return [end - start for start, end in pairwise(self._marks)]


def within_one_run(module: GPT2, contenders: Contenders, **options: Any) -> tuple[Seconds, dict[str, Seconds]]:
    """A bare lap, and what each contender adds to it. On a CPU nothing overlaps, so that is the time in its hooks."""
    seconds = race(module, {name: make() for name, make in contenders.items()}, steps=LAP, **options)
    added = {name: sum(by_step) for name, by_step in seconds.items()}
    (lap,) = module.laps
    return [lap - sum(added.values())], {name: [extra] for name, extra in added.items()}


def run_against_run(module: GPT2, contenders: Contenders, **options: Any) -> tuple[Seconds, dict[str, Seconds]]:
    """The same from runs that take turns. On a GPU, host time may be hidden, and a wait costs after its hook too."""

    def laps(*callbacks: Callback) -> Seconds:
        fit(module, callbacks, WARM_UP + 3 * LAP, **options)
        return module.laps[1:]  # in the first, kernels are compiled and the device's clock settles

    bare: Seconds = []
    added: dict[str, Seconds] = {name: [] for name in contenders}
    for _ in range(2):
        baseline = laps()
        bare += baseline
        for name, make in contenders.items():
            added[name] += [lap - base for lap, base in zip(laps(make()), baseline, strict=True)]
    return bare, added


def run(backend: str) -> Iterator[Result]:
    peers = {f"{peer.name}, every {LAP} steps": peer for peer in PEERS}
    contenders: dict[str, Callable[[], Callback]] = {
        HEALTH: partial(preset, "health", backend),
        GUARDED: partial(preset, "guarded", backend, "monitors.skip_spikes.when.after=0"),
        RECORDER: partial(preset, "flight_recorder", backend),
        **{name: partial(peer.callback, LAP) for name, peer in peers.items() if peer.is_installed},
    }
    tokens = torch.randint(VOCABULARY, (BATCH, TOKENS + 1), device=DEVICE)
    compare = run_against_run if ON_GPU else within_one_run
    with offline_wandb() as logger:
        bare, added = compare(
            GPT2(), contenders, data=tokens, precision=PRECISION, logger=logger, log_every_n_steps=LAP
        )

    yield Result(f"a bare step of {BATCH} x {TOKENS} tokens, {PRECISION}", [1e3 * lap / LAP for lap in bare], "ms")
    targets = {HEALTH: 1, GUARDED: target(gpu=1), RECORDER: 5}
    for name in (HEALTH, GUARDED, RECORDER, *peers):
        if name in added:
            yield Result(name, [100 * share for share in ratios(added[name], bare)], "%", at_most=targets.get(name))
        else:
            yield Result(name, [], "not installed")
