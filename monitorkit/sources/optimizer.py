"""The sources that look at the optimizer's work: `update`, `optimizer_state` and `adam_ratio`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.devices import widened
from monitorkit.errors import abridge
from monitorkit.plan.job import Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch, Reader
from monitorkit.sources.gradients import Gradients
from monitorkit.sources.weights import held_by

# `adam_ratio` is computed for this many elements at a time, or for one tensor if that is larger.
_MOST_ELEMENTS = 1 << 23


class Updates(Reader):
    """Compares the weights with a copy taken before the step, which holds for any optimizer."""

    def __init__(self) -> None:
        self._wanted: Sequence[Layer] = ()
        self._before: dict[Layer, Tensor] = {}
        self._updates: dict[Layer, Tensor] = {}

    def listen(self, layers: Iterable[Layer]) -> None:
        self._wanted = list(dict.fromkeys(layers))

    def before_step(self, optimizer: Optimizer) -> None:
        if self._wanted:
            held = held_by(optimizer)
            for layer, weights in zip(self._wanted, current(self._wanted), strict=True):
                if weights is not None and id(weights) in held and layer not in self._before:
                    # At least float32, or the difference would be rounded.
                    self._before[layer] = weights.detach().to(
                        torch.promote_types(weights.dtype, torch.float32), copy=True
                    )

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        for layer, weights in zip(layers, current(layers), strict=True):
            if weights is not None and layer in self._before:
                self._updates[layer] = self._before.pop(layer).neg_().add_(weights)
        yield Batch([self._updates.get(layer) for layer in layers])

    def release(self) -> None:
        self._wanted, self._before, self._updates = (), {}, {}

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return current(layers)

    def why_empty(self, hook: str) -> str:
        return "no optimizer that holds the selected parameters stepped in that batch"


class OptimizerState(Reader):
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def of(self, parameter: Tensor | None) -> dict[str, Any]:
        # `state` is a defaultdict, which indexing would add to.
        return next(
            (opt.state[parameter] for opt in self._optimizers if parameter is not None and parameter in opt.state), {}
        )

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        entries = (self.of(parameter).get(probe.select or "") for parameter in current(layers))
        yield Batch([entry if isinstance(entry, Tensor) else None for entry in entries])

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return current(layers)

    def why_empty(self, hook: str) -> str:
        names = {name: None for opt in self._optimizers for state in opt.state.values() for name in state}
        return f"the optimizer's state has no such tensor; it has {abridge(list(names), 8) or 'nothing yet'}"


class AdamRatio(Reader):
    """g / sqrt(max(v, eps^2)), with the bias-corrected v that the step has just used (arXiv 2304.13013)."""

    def __init__(self, optimizers: Sequence[Optimizer], gradients: Gradients) -> None:
        self._optimizers = optimizers
        self._gradients = gradients
        self._state = OptimizerState(optimizers)

    def read(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Batch]:
        parameters = current(layers)
        groups = {id(p): group for opt in self._optimizers for group in opt.param_groups for p in group["params"]}
        for gradients, factor in self._gradients.read(layers, probe, hook):
            ratios: list[Tensor | None] = [None] * len(layers)
            elements = 0
            for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
                state, group = self._state.of(parameter), groups.get(id(parameter), {})
                if gradient is None or "exp_avg_sq" not in state or not {"betas", "eps"} <= group.keys():
                    continue
                correction = 1 - group["betas"][1] ** _as_number(state.get("step", group.get("step")))
                root = (widened(state["exp_avg_sq"]) / correction).sqrt_().clamp_(min=group["eps"])
                ratios[i] = widened(gradient.to_dense()) / root
                elements += root.numel()
                if elements >= _MOST_ELEMENTS:
                    yield Batch(ratios, factor)
                    ratios, elements = [None] * len(layers), 0
            yield Batch(ratios, factor)

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return self._gradients.expected(layers, probe)

    def why_empty(self, hook: str) -> str:
        return (
            "it needs Adam's `exp_avg_sq`, which exists from the first step that is not skipped, "
            "and gradients that are still there when the batch ends"
        )


def _as_number(step: Any) -> Any:
    """A step count that lives on the device stays there. float64, since 1 - beta^step cancels."""
    return step.double() if isinstance(step, Tensor) else step
