"""What guarding every step of GPT-2 small against NaNs and spikes costs."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.measure import Result, now, ratios, target
from benchmarks.rig import WARM_UP, Tensors, gpt2_small_shapes, one_read, preset, race

HISTORY = 10  # a ratio has no value before this many readings


class TimedStep(Tensors):
    """Times what `optimizer.step` does besides its closure. This optimizer does nothing, so that is the guards'."""

    def __init__(self) -> None:
        super().__init__(gpt2_small_shapes())
        self.seconds: list[float] = []

    def on_train_start(self) -> None:
        super().on_train_start()
        optimizer = self.trainer.optimizers[0]
        guarded_step: Any = optimizer.step

        def step(closure: Any) -> None:
            in_closure = 0.0

            def timed_closure() -> torch.Tensor:
                nonlocal in_closure
                start = now()
                loss = closure()
                in_closure = now() - start
                return loss

            start = now()
            guarded_step(closure=timed_closure)
            self.seconds.append(now() - start - in_closure)

        # Guards are in place by now, so this wraps them.
        vars(optimizer)["step"] = step


def run(backend: str) -> Iterator[Result]:
    module = TimedStep()
    overrides = ["monitors=[skip_nonfinite,skip_spikes]", "monitors.skip_spikes.when.after=0"]
    guards = preset("guarded", backend, *overrides)
    seconds = race(module, {"read": one_read(), "guards": guards}, steps=HISTORY + 20)
    read, in_hooks, in_step = (
        seconds["read"][HISTORY:],
        seconds["guards"][HISTORY:],
        module.seconds[WARM_UP + HISTORY :],
    )
    total = [a + b for a, b in zip(in_hooks, in_step, strict=True)]
    yield Result("one read", [1e3 * t for t in read], "ms")
    yield Result("skip_nonfinite and skip_spikes", ratios(total, read), "reads", at_most=target(cpu=2.5))
    yield Result("  of which inside optimizer.step", [1e6 * t for t in in_step], "us")
