"""python -m monitorkit.selftest.trials DEVICE BACKEND SECS FILE

The trials of one backend. They have a process of their own, which a faulty kernel may end, and so each adds its line to
the file at once.
"""

import json
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monitorkit.errors import in_brief
from monitorkit.kernels.backend import Backend
from monitorkit.kernels.choice import choose_backend
from monitorkit.loops.attachment import Attachment
from monitorkit.loops.plain import attach

VALUES, GUARD, REPLAY = "values against float64", "a guard", "a replay"
PRESETS = ("health", "guarded", "stability", "flight_recorder", "finetune")

_TOLERANCE = 1e-4
_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "l1": lambda x: x.abs().sum(),
    "l2": lambda x: x.square().sum().sqrt(),
    "mean": lambda x: x.mean(),
    "absmax": lambda x: x.abs().max(),
    "min": lambda x: x.min(),
    "zero_frac": lambda x: (x == 0).double().mean(),
}
_CYCLE = 10  # steps, after which every shipped monitor has been due
_VOCABULARY = 512


class Failed(Exception):
    """A trial has seen a wrong result."""


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return x + self.mlp(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Trials:
    def __init__(self, device: torch.device, backend: str) -> None:
        self._device, self._backend = device, backend

    @contextmanager
    def _attached(self, model: nn.Module, optimizer: Any, monitors: Any, **options: Any) -> Iterator[Attachment]:
        options |= {"backend": self._backend, "on_error": "raise"}
        with tempfile.TemporaryDirectory() as folder, attach(model, optimizer, monitors, dir=folder, **options) as run:
            yield run

    def values(self) -> str:
        """Of weights whose sizes end inside a kernel's block, in each dtype."""
        if type(choose_backend(self._backend, self._device, _fail)) is Backend and self._backend != "torch":
            raise Failed("it cannot run on this device")
        sizes, worst = (1, 1000, 300_007), 0.0
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = [(torch.randn(size).relu() * 3 + torch.randn(size).round()).to(dtype) for size in sizes]
            model = nn.ParameterList(tensors).to(self._device)
            optimizer = torch.optim.SGD(model.parameters(), 0.0)
            logged: dict[str, float] = {}
            monitors = {"x": {"source": "param", "stats": list(_FORMULAS)}}
            with self._attached(model, optimizer, monitors, log=lambda row, _, to=logged: to.update(row)):
                optimizer.step()
            for stat, formula in _FORMULAS.items():
                expected = formula(torch.cat(tensors).double()).item()
                worst = max(worst, error := abs(logged[f"x/{stat}/total"] / expected - 1))
                if not error <= _TOLERANCE:
                    raise Failed(f"{stat} in {dtype} is off by {error:.1g}")
        return f"within {worst:.0e}"

    def _through_a_nan(self, preset: str, is_fused: bool) -> tuple[list[bool], dict[str, Any]]:
        """Gives whether each of four steps moved the weights, and any autopsy. Row 2 of step 2 has a root of 0."""
        model, moved = nn.Linear(8, 8).to(self._device), []
        optimizer = torch.optim.Adam(model.parameters(), fused=is_fused)
        with self._attached(model, optimizer, preset) as monitor:
            for step in range(4):
                weights, before = torch.ones(4, 1), model.weight.detach().clone()
                weights[2] = step != 2
                loss = (model(torch.randn(4, 8).to(self._device)).square() * weights.to(self._device)).sqrt().mean()
                loss.backward()
                monitor.observe(loss)
                optimizer.step()
                optimizer.zero_grad()
                moved.append(not torch.equal(model.weight, before))
            monitor.close()
            incidents = [json.loads(file.read_bytes()) for file in monitor.run_dir.glob("incidents/*/rank0.json")]
        return moved, incidents[0]["autopsy"] if incidents else {}

    def guard(self) -> str:
        for is_fused in (False, True):
            if (moved := self._through_a_nan("guarded", is_fused)[0]) != [True, True, False, True]:
                raise Failed(f"with fused={is_fused}, these steps moved the weights: {moved}")
        return "skipped the NaN"

    def replay(self) -> str:
        autopsy = self._through_a_nan("autopsy", is_fused=False)[1]
        if (autopsy.get("op"), autopsy.get("samples")) != ("sqrt", [2]):
            raise Failed(autopsy.get("text", "there was no incident"))
        return "named the op and the row"

    def cost(self, preset: str, secs: float) -> dict[str, float]:
        """A bare and a watched Transformer take turns, a cycle of steps each."""
        is_small = self._device.type == "cpu"
        width, blocks, shape = (128, 4, (4, 64)) if is_small else (768, 12, (4, 512))
        tokens = torch.randint(_VOCABULARY, shape).to(self._device)
        runs = []
        for _ in range(2):
            layers = nn.Embedding(_VOCABULARY, width), *(Block(width) for _ in range(blocks))
            model = nn.Sequential(*layers, nn.Linear(width, _VOCABULARY)).to(self._device)
            runs.append((model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)))
        times: list[tuple[float, float]] = []
        with ExitStack() as stack:
            monitor = stack.enter_context(self._attached(*runs[1], preset))
            end = math.inf
            while len(times) < 2 or time.perf_counter() < end:
                times.append((self._cycle(*runs[0], tokens, None), self._cycle(*runs[1], tokens, monitor)))
                end = min(end, time.perf_counter() + secs)
        settled = times[1:]  # the first compiles the plan and the kernels
        share = statistics.median(watched / bare for bare, watched in settled) - 1
        return {"share": share, "bare_secs": statistics.median(bare for bare, _ in settled) / _CYCLE}

    def _cycle(self, model: nn.Module, optimizer: Any, tokens: Tensor, monitor: Attachment | None) -> float:
        start = time.perf_counter()
        for _ in range(_CYCLE):
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._has_bfloat16()):
                loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
            loss.backward()
            if monitor is not None:
                monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # which waits for the device
        return time.perf_counter() - start

    def _has_bfloat16(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.get_device_capability(self._device) >= (8, 0)


def _fail(text: str) -> None:
    raise Failed(text)


def main(device: str, backend: str, secs: str, file: str) -> None:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    trials = Trials(torch.device(device), backend)
    plan: dict[str, Callable[[], object]] = {VALUES: trials.values, GUARD: trials.guard, REPLAY: trials.replay}
    plan |= {preset: partial(trials.cost, preset, float(secs)) for preset in PRESETS}
    for name, trial in plan.items():
        try:
            line = {"trial": name, "result": trial()}
        except Exception as error:
            line = {"trial": name, "failure": str(error) if isinstance(error, Failed) else in_brief(error)}
        with Path(file).open("a", encoding="utf-8") as lines:
            print(json.dumps(line), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
