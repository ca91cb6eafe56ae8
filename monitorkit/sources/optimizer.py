"""The sources that look at the optimizer's work: `update`, `optimizer_state` and `adam_ratio`."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit.compat import foreach
from monitorkit.devices import alike, widened
from monitorkit.errors import abridge
from monitorkit.kernels.blocks import pack_size
from monitorkit.optimizers import epsilons, held_by, with_inner
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Listener, Source, Sources, Tensors
from monitorkit.sources.parameters import Gradients

# `adam_ratio` is computed for at least this many elements at a time.
_FEWEST_ELEMENTS = 1 << 23


class Updates(Source):
    """The weights minus a copy that was taken before the step, which holds for any optimizer."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._wanted: dict[Layer, None] = {}
        self._negated: dict[Layer, Tensor] = {}  # the copies, to which the new weights have yet to be added
        self._updates: dict[Layer, Tensor] = {}

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        self._wanted |= dict.fromkeys(listener.parts)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if layers := [layer for layer in self._wanted if layer not in self._negated]:
            held = held_by(optimizer)
            weights: list[Any] = [tensor if id(tensor) in held else None for tensor in current(layers)]
            for indices in alike(weights):
                copies = _negated_copies([weights[i] for i in indices])
                self._negated.update(zip([layers[i] for i in indices], copies, strict=True))

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        copied = [layer for layer in layers if layer in self._negated]
        weights: list[Any] = current(copied)
        for indices in alike(weights):
            updates = {copied[i]: self._negated.pop(copied[i]) for i in indices}
            foreach("add_", list(updates.values()), [weights[i] for i in indices])
            self._updates |= updates
        yield Tensors([self._updates.get(layer) for layer in layers])

    def release(self) -> None:
        self._wanted, self._negated, self._updates = {}, {}, {}

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return current(layers)

    def why_empty(self, hook: str) -> str:
        return "no optimizer that holds the selected parameters stepped in that batch"


def _negated_copies(weights: list[Tensor]) -> list[Tensor]:
    """In at least float32, or the difference would be rounded."""
    if weights[0].element_size() >= 4:
        return foreach("neg", weights)
    copies = [widened(tensor) for tensor in weights]
    foreach("neg_", copies)
    return copies


def _states(optimizers: Sequence[Optimizer], parameters: Sequence[Tensor | None]) -> list[dict[str, Any]]:
    """Each parameter's, with that of any wrapped optimizer. `state` is a defaultdict, which indexing would add to."""
    tables = [getattr(inner, "state", {}) for optimizer in optimizers for inner in with_inner(optimizer)]
    return [dict(ChainMap(*(table.get(parameter, {}) for table in tables))) for parameter in parameters]


def _trained(layers: Iterable[Layer], optimizers: Sequence[Optimizer]) -> list[Layer]:
    held = held_by(*optimizers)
    return [x for x in layers if (weight := x.tensor) is not None and weight.requires_grad and id(weight) in held]


class OptimizerState(Source):
    """The entry of the optimizer's state that `select` names."""

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        entries = (state.get(probe.select or "") for state in _states(self.optimizers, current(layers)))
        yield Tensors([entry if isinstance(entry, Tensor) else None for entry in entries])

    def left_out(self, job: Job) -> tuple[list[Layer], str]:
        layers, name = _trained(job.own_read.layers, self.optimizers), job.own_read.probe.select or ""
        states = zip(layers, _states(self.optimizers, current(layers)), strict=True)
        return [layer for layer, state in states if name not in state], f"their optimizer keeps no `{name}` for them"

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return current(layers)

    def why_empty(self, hook: str) -> str:
        names = {name: None for opt in self.optimizers for state in opt.state.values() for name in state}
        return f"the optimizer's state has no such tensor; it has {abridge(list(names), 8) or 'nothing yet'}"


class _AdamState(NamedTuple):
    position: int
    gradient: Tensor
    second_moment: Tensor
    step: Any
    beta: float
    eps: float


class AdamRatio(Gradients):
    """g / sqrt(max(v, eps^2)), with the bias-corrected v that the step has just used (arXiv 2304.13013)."""

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        parameters = current(layers)
        for gradients, factor in super().read_all(layers, probe, hook):
            states = list(self._adam_states(parameters, gradients))
            for indices in alike([state.second_moment for state in states]):
                for chunk in _chunks([states[i] for i in indices]):
                    ratios: list[Tensor | None] = [None] * len(layers)
                    for state, ratio in zip(chunk, _ratios(chunk), strict=True):
                        ratios[state.position] = ratio
                    yield Tensors(ratios, factor)

    def _adam_states(self, parameters: Sequence[Tensor | None], gradients: Sequence[Any]) -> Iterator[_AdamState]:
        groups = {id(p): group for opt in self.optimizers for group in opt.param_groups for p in group["params"]}
        states = _states(self.optimizers, parameters)
        for position, (parameter, gradient, state) in enumerate(zip(parameters, gradients, states, strict=True)):
            group = groups.get(id(parameter), {})
            moment, step = state.get("exp_avg_sq", ()), state.get("step", group.get("step"))
            betas, eps = group.get("betas", ()), group.get("eps", ())
            # Other optimizers use these names too, for moments that are factored, quantised or per tensor.
            is_per_element = isinstance(moment, Tensor) and gradient is not None and moment.shape == gradient.shape
            has_settings = isinstance(betas, Sequence) and len(betas) == 2 and isinstance(eps, float | int)
            if is_per_element and has_settings and step is not None and moment.is_floating_point():
                yield _AdamState(position, gradient, moment, step, betas[1], eps)

    def _not_adams(self, layers: Iterable[Layer]) -> list[Layer]:
        layers = _trained(layers, self.optimizers)
        weights = current(layers)
        adams = {state.position for state in self._adam_states(weights, weights)}
        like_adam = epsilons(self.optimizers)  # whose state may be still to come
        states = enumerate(zip(layers, weights, _states(self.optimizers, weights), strict=True))
        return [x for i, (x, weight, state) in states if i not in adams and (state or id(weight) not in like_adam)]

    def left_out(self, job: Job) -> tuple[list[Layer], str]:
        return self._not_adams(job.own_read.layers), "their optimizer has no state like Adam's"

    def applies(self, job: Job) -> bool:
        return len(self._not_adams(job.own_read.layers)) < len(_trained(job.own_read.layers, self.optimizers))

    def why_empty(self, hook: str) -> str:
        names = " or ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in self.optimizers))
        return (
            f"{names} had no state like Adam's. It needs Adam's `exp_avg_sq`, which exists from the first step "
            "that is not skipped, and gradients that are still there when the batch ends"
        )


def _chunks(states: list[_AdamState]) -> Iterator[list[_AdamState]]:
    sizes = [state.gradient.numel() for state in states]
    room = max(_FEWEST_ELEMENTS, pack_size(sum(sizes), states[0].gradient.device))
    start = used = 0
    for end, size in enumerate(sizes, 1):
        used += size
        if used >= room or end == len(sizes):
            yield states[start:end]
            start, used = end, 0


def _ratios(states: list[_AdamState]) -> list[Tensor]:
    moments, gradients = [state.second_moment for state in states], [state.gradient for state in states]
    if moments[0].element_size() < 4:
        moments = list(map(widened, moments))
    ratios = foreach("div", moments, _bias_corrections(states))
    foreach("sqrt_", ratios)
    for eps in dict.fromkeys(state.eps for state in states):  # a DTensor of torch 2.6 takes no list of limits
        foreach("clamp_min_", [x for x, state in zip(ratios, states, strict=True) if state.eps == eps], eps)
    foreach("reciprocal_", ratios)
    foreach("mul_", ratios, [x if x.layout is torch.strided else x.to_dense() for x in gradients])
    return ratios


def _bias_corrections(states: list[_AdamState]) -> Sequence[Any]:
    """1 - beta^step. Step counts that live on the device stay there, where `expm1` keeps it from cancelling."""
    if not isinstance(first := states[0].step, Tensor) or first.is_cpu:
        return [1 - float(state.beta) ** float(state.step) for state in states]
    logs = [math.log(state.beta) if state.beta else -math.inf for state in states]
    return torch.stack(foreach("mul", [state.step for state in states], logs)).expm1_().neg_().unbind()
