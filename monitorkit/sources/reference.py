"""The sources `initial` and `change`: a copy of the weights that training began with, and the way from there."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from monitorkit import compat
from monitorkit.devices import CPU, alike, move, widened
from monitorkit.distributed.topology import is_dtensor, local_part
from monitorkit.errors import abridge
from monitorkit.messages import log
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Source, Sources, Tensors

MOST_BYTES_SAVED = 256 << 20
_ELEMENTS_AT_A_TIME = 1 << 26


class Reference(Source):
    """Each rank keeps its own part of each weight, in the weight's dtype."""

    state_key = "Reference"

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._copies: dict[Layer, Tensor] = {}
        self._is_offloaded = False
        self._has_warned = False

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        self._is_offloaded |= job.spec.offload
        for layer, weight in zip(layers, current(layers), strict=True):
            if weight is not None and job.spec.trainable in (None, weight.requires_grad):
                self._keep(layer, weight)

    def _keep(self, layer: Layer, weight: Tensor) -> None:
        if layer not in self._copies:
            own = local_part(weight.detach())
            self._copies[layer] = own.to(CPU if self._is_offloaded else own.device, copy=True)

    def read_all(self, layers: Sequence[Layer], probe: Probe, hook: str) -> Iterator[Tensors]:
        weights = {index: weight for index, weight in enumerate(current(layers)) if weight is not None}
        if late := [index for index in weights if layers[index] not in self._copies]:
            names = abridge([layers[index].name for index in late], 3)
            is_news = self._step() > 0  # a lazy layer gets its weights in the first step
            text = "The change in %s is measured from step %d, when it was first seen to train."
            log.log(logging.WARNING if is_news else logging.INFO, text, names, self._step())
            for index in late:
                self._keep(layers[index], weights[index])
        # A few at a time, so that neither the differences nor what comes up from the host are ever whole.
        for chunk in _chunks(weights):
            own = [local_part(weights[index].detach()) for index in chunk]
            values = [move(self._copies[layers[index]], x.device) for index, x in zip(chunk, own, strict=True)]
            for same in alike(own) if probe.source == "change" else ():
                now, then = ([widened(tensors[i]) for i in same] for tensors in (own, values))
                for i, change in zip(same, compat.foreach("sub", now, then), strict=True):
                    values[i] = change
            tensors: list[Tensor | None] = [None] * len(layers)
            for index, value in zip(chunk, values, strict=True):
                tensors[index] = _placed_like(value, weights[index])
            yield Tensors(tensors)

    def _step(self) -> int:
        return self.context.loop.step()

    def expected(self, layers: Sequence[Layer], probe: Probe) -> Sequence[Tensor | None]:
        return current(layers)

    def state_dict(self, is_stored: bool) -> dict[str, Any]:
        """A checkpoint gets a small reference, such as that of adapters, and would be swollen by a large one."""
        is_too_much = sum(copy.nbytes for copy in self._copies.values()) > MOST_BYTES_SAVED
        if is_stored and (is_too_much or self.context.topology.has_shards or self._has_warned):
            return {}
        copies = {layer.name: copy.cpu() if is_stored else copy for layer, copy in self._copies.items()}
        return {"weights": copies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "weights" not in state and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The change in the weights is measured from this resume, not from the start of training: "
                "a checkpoint holds the reference only if it is unsharded and at most %d MiB.",
                MOST_BYTES_SAVED >> 20,
            )
        for layer, copy in self._copies.items():
            if (saved := state.get("weights", {}).get(layer.name)) is not None and saved.shape == copy.shape:
                copy.copy_(saved)


def _chunks(weights: dict[int, Tensor]) -> Iterator[list[int]]:
    chunk, size = [], 0
    for index, weight in weights.items():
        chunk.append(index)
        if (size := size + weight.numel()) >= _ELEMENTS_AT_A_TIME:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _placed_like(own: Tensor, weight: Any) -> Tensor:
    if not is_dtensor(weight):
        return own
    return type(weight).from_local(
        own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
