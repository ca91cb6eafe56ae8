"""The reference: training on the global batches in a plain loop, with neither Lightning nor monitorkit."""

import re
from collections import defaultdict
from functools import partial

import pytest
import torch

from tests.distributed.model import Net, Spread, sgd
from tests.support import reference
from tests.support.training import gradients, weights


class PlainRun:
    """
    Attributes:
        steps: For each step, the tensors of each source by layer, each in a list.
    """

    def __init__(self, net=Net):
        self.task = Spread(net=net)
        self.optimizer = sgd(self.task.parameters())
        self.steps = []
        for name, module in self.task.named_modules():
            module.register_forward_hook(partial(self._keep, name))

    def _keep(self, name, module, args, output):
        self._seen["input"][name].append(args[0].detach())
        self._seen["output"][name].append(output.detach())
        if output.requires_grad:
            output.register_hook(self._seen["output_grad"][name].append)

    def _open(self):
        self._seen = defaultdict(lambda: defaultdict(list))
        return self._seen

    def train(self, data, accumulation=1, max_norm=None):
        for start in range(0, len(data), accumulation):
            seen, window = self._open(), data[start : start + accumulation]
            self.optimizer.zero_grad()
            loss = sum(map(self.task.loss, window)) / accumulation
            loss.backward()
            if max_norm is not None:
                seen["norm"] = torch.nn.utils.clip_grad_norm_(self.task.parameters(), max_norm).item()
            seen["param"] = {name: [tensor] for name, tensor in weights(self.task).items()}
            seen["grad"] = {name: [tensor] for name, tensor in gradients(self.task).items()}
            seen["loss"], seen["batch_mean"] = loss.item(), torch.cat(window).mean().item()
            self.steps.append(seen)
            self.optimizer.step()
        return self

    @torch.no_grad()
    def outputs(self, data):
        seen = self._open()
        for batch in data:
            self.task.loss(batch)
        return seen["output"]


def only(pattern, layers):
    return {name: tensors for name, tensors in layers.items() if re.search(pattern, name)}


def pooled(readings):
    return {name: [t for reading in readings for t in reading[name]] for name in readings[0]}


def expected(monitor, stats, by_step, total=True):
    """A monitor's part of `series`, from `{step: {layer: tensors}}`."""
    table = defaultdict(dict)
    for step, layers in by_step.items():
        groups = layers | ({"total": [t for tensors in layers.values() for t in tensors]} if total else {})
        for group, tensors in groups.items():
            for stat in stats:
                if (value := _expect(stat, tensors)) is not None:
                    table[f"{monitor}/{stat}/{group}"][step] = value
    return dict(table)


def _expect(stat, tensors):
    # Ranks add up in another order than one process does, so the extreme element itself can differ by rounding.
    if stat in ("min", "max", "absmax", "p0", "p100"):
        return pytest.approx(reference.value(stat, *tensors), rel=0, abs=1e-5 * reference.value("absmax", *tensors))
    return reference.expect(stat, *tensors)


def part(series, monitor, stats):
    return {key: steps for key, steps in series.items() if key.split("/")[0] == monitor and key.split("/")[1] in stats}


def assert_vectors(found, layers, axis):
    """Compares `orchestrator.channels` with the stats of each slice of `{layer: tensors}`."""
    assert found.keys() == layers.keys()
    for name, tensors in layers.items():
        channels = list(zip(*(tensor.unbind(axis) for tensor in tensors), strict=True))
        for stat, vector in found[name].items():
            wanted = [_expect(stat, channel) for channel in channels]
            assert [None if x != x else x for x in vector.tolist()] == wanted, (name, stat)
