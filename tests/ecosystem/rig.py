"""Running a case bare or under presets, and seeing by torch's own hooks what it did."""

import logging
import math
import random
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import monitorkit
from tests.ecosystem.awaited import AWAITED
from tests.loops.drivers import forget_accelerator

# `calibration` is for trained models, and `moe` refuses a model that is no mixture.
OBSERVERS = ("health", "stability", "flight_recorder", "finetune")


@dataclass(frozen=True)
class Case:
    """A set-up.

    Attributes:
        train: Takes a `Watch` and a number of steps, trains, and returns what the user's own code logged.
        checks_forward: The library raises on a NaN in its forward pass, so one is planted in backward.
    """

    name: str
    train: Callable[["Watch", int], Any]
    checks_forward: bool = False

    @property
    def awaits(self):
        return AWAITED.get(self.name, {})


class Planter:
    """A hook that spoils one output, or its gradient. A replay's copy of it does what it did."""

    def __init__(self, is_time, is_in_backward):
        self._is_time, self._is_in_backward = is_time, is_in_backward
        self._original, self._has_planted = id(self), False

    def __call__(self, module, args, output):
        if not getattr(output, "requires_grad", False):
            return None
        if not (self._is_time() if id(self) == self._original else self._has_planted):
            return None
        self._has_planted = True
        if self._is_in_backward:
            output.register_hook(lambda gradient: gradient * math.nan)  # planted
            return None
        return output * math.nan  # planted


class Watch:
    """What a case is given. It offers the monitors in the form that each loop takes, or nothing in a bare run."""

    def __init__(self, folder, presets, overrides, nan_step, is_nan_in_backward):
        self.folder = Path(folder)
        self._arguments = {"overrides": overrides, "dir": self.folder / "monitorkit", "on_error": "raise"}
        self._presets = presets
        self._nan_step, self._is_nan_in_backward = nan_step, is_nan_in_backward
        self.modules = []
        self.norms = []  # in float64, of the model's gradients as each step's last backward left them
        self._norm = None
        self.cleanup = ExitStack()

    def follow(self, model, *others, first=None):
        """Names the model, and any other modules whose weights count, such as its moving average.

        Args:
            first: Where optimizers take turns, the part of the model that the first one trains, with its `optimizer`.
        """
        self.modules = [model, *others]
        backward = torch.autograd.backward

        def measured(*args, **kwargs):
            backward(*args, **kwargs)
            gradients = [x.grad.double() for x in (first or model).parameters() if x.grad is not None]
            self._norm = math.sqrt(sum(x.square().sum().item() for x in gradients))

        def after_step(optimizer, *_):
            if self._norm is not None and (first is None or optimizer is first.optimizer):
                self.norms.append(self._norm)
            self._norm = None

        self.cleanup.enter_context(mock.patch("torch.autograd.backward", measured))
        self.cleanup.enter_context(register_optimizer_step_post_hook(after_step))
        if self._nan_step is not None:
            for module in model.modules():
                if any(x.requires_grad for x in module.parameters(recurse=False)):
                    module.register_forward_hook(Planter(lambda: self._is_time_for_a_nan(), self._is_nan_in_backward))

    def _is_time_for_a_nan(self):
        is_time = len(self.norms) == self._nan_step
        self._nan_step = None if is_time else self._nan_step
        return is_time

    def for_lightning(self):
        return [monitorkit.MonitorOrchestrator.from_preset(self._presets, **self._arguments)] if self._presets else []

    def for_trainer(self):
        return [monitorkit.TransformersCallback.from_preset(self._presets, **self._arguments)] if self._presets else []

    def attach(self, model, optimizer=None):
        if not self._presets:
            return nullcontext(SimpleNamespace(observe=lambda loss: None, end_epoch=lambda: None))
        return monitorkit.attach(model, optimizer, self._presets, **self._arguments)


@dataclass
class Outcome:
    weights: list
    logs: Any
    norms: list
    warnings: list
    folder: Path

    @property
    def is_finite(self):
        return all(tensor.isfinite().all() for state in self.weights for tensor in state.values())

    @property
    def alarms(self):
        """All that would make a user look up: warnings as they were said, and findings that are more than notes."""
        return self.warnings + [x["text"] for x in monitorkit.findings(self.folder) if x["severity"] != "note"]


class _Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.said = []

    def emit(self, record):
        self.said.append(record.getMessage())


def run(case, folder, steps, presets=(), overrides=(), nan_step=None):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    forget_accelerator()
    watch, warnings = Watch(folder, presets, overrides, nan_step, case.checks_forward), _Warnings()
    logging.getLogger("monitorkit").addHandler(warnings)
    watch.cleanup.callback(logging.getLogger("monitorkit").removeHandler, warnings)
    with watch.cleanup:
        logs = case.train(watch, steps)
    return Outcome([module.state_dict() for module in watch.modules], logs, watch.norms, warnings.said, watch.folder)
