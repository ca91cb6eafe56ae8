"""What the autopsy and the doctor cost on healthy steps: host time, on a model whose step is all overhead."""

from collections.abc import Iterator

import torch

from benchmarks.device import GPT2, NARROW
from benchmarks.measure import Result, host_time, ratios
from benchmarks.rig import preset, race

_SETTLED, _STEPS, _CYCLE = 100, 400, 50


def run(backend: str) -> Iterator[Result]:
    tokens = torch.randint(NARROW.vocabulary, (NARROW.batch, NARROW.tokens + 1))
    recorder = preset("flight_recorder", backend, "+monitors=[skip_nonfinite]", "callbacks.monitorkit.save_batch=true")
    contenders = {"autopsy": preset("autopsy", backend), "parts": recorder}
    seconds = race(GPT2(NARROW, False), contenders, _SETTLED, host_time, data=tokens)
    yield Result("autopsy over the recorder, the guard and the batch", ratios(*seconds.values()), "x", at_most=1)

    contenders = {"doctor": preset("doctor", backend), "health": preset("health", backend)}
    seconds = race(GPT2(NARROW, False), contenders, _SETTLED + _STEPS, host_time, data=tokens)
    starts = range(_SETTLED, _SETTLED + _STEPS, _CYCLE)
    doctor, health = ([sum(times[start : start + _CYCLE]) for start in starts] for times in seconds.values())
    yield Result("doctor over health, from step 100", ratios(doctor, health), "x", at_most=2)
