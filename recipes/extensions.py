"""python recipes/train.py experiment=extensions

A source, a mergeable stat and a sink, as they would stand in a package of your own.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from monitorkit import MergeableStat, Sink, Source


class Agreement(Source):
    """Each gradient times Adam's momentum: negative where this batch pulls against the earlier ones."""

    layers = "parameter"
    hooks = ("on_before_optimizer_step",)

    def read(self, layer: Any) -> torch.Tensor | None:
        weight = layer.tensor
        momentum = self.optimizers[0].state.get(weight, {}).get("exp_avg")
        return None if momentum is None or weight.grad is None else weight.grad * momentum


negative_frac = MergeableStat(lambda s: s["negatives"] / s["count"], sums={"negatives": lambda x: x < 0})


class JsonLines(Sink):
    """A line of JSON for each step."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps({"step": step, **values}), file=file)
