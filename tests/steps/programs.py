"""Training loops as data: a list of changes and steps, which `attach` or a Trainer is then made to run."""

import copy
import math
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import monitorkit
from tests.support.training import loader, make_trainer

LAYERS = ("stem", "body", "head")
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.5),
    "adam": partial(torch.optim.Adam, lr=0.01),
    "fused adam": partial(torch.optim.Adam, lr=0.01, fused=True),
}
MONITORS = ["+monitors=[grad_norm,skip_nonfinite]", "monitorkit.every=1"]
MAX_NORM = 0.01


@dataclass
class Step:
    """
    Attributes:
        changes: Those that come before it, each as the name of a method of `World` and its arguments.
        nan: The layer whose gradient gets one, or `input`.
        is_taken: False where the loop itself leaves out the optimizers' step.
    """

    changes: list
    micro_batches: int = 1
    clips: bool = False
    nan: str | None = None
    is_taken: bool = True
    resumes: bool = False


@dataclass
class Fact:
    """What really happened in a step."""

    step: Step
    norm: float
    has_scaler: bool
    number: int | None = None  # as monitorkit counts
    moved: list = field(default_factory=list)  # for each optimizer that has something to train


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = (nn.Linear(4, 4) for _ in LAYERS)

    def forward(self, x):
        return self.head(self.body(self.stem(x).tanh()).tanh())


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def held(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def is_training(optimizer):
    return any(p.requires_grad for p in held(optimizer))


class World:
    """A model, its optimizers and its scaler, and all that a user may do to them."""

    def __init__(self, frozen, has_scaler):
        torch.manual_seed(0)
        self.model, self.facts = Model(), []
        for name in frozen:
            self.model.get_submodule(name).requires_grad_(False)
        self.rebuild("adam", False)
        self.set_scale(64.0 if has_scaler else None)

    def trainable(self):
        return [p for p in self.model.parameters() if p.requires_grad]

    def rebuild(self, kind, is_split):
        matrices, biases = ([p for p in self.trainable() if p.dim() == dim] for dim in (2, 1))
        parts = [matrices, biases] if is_split else [self.trainable()]
        self.optimizers = [OPTIMIZERS[kind](part) for part in parts]

    def freeze(self, name):
        self.model.get_submodule(name).requires_grad_(False)

    def unfreeze(self, name, how):
        layer = self.model.get_submodule(name).requires_grad_(True)
        if not any(p is layer.weight for x in self.optimizers for p in held(x)):
            self._take_in(layer, how)

    def replace(self, name, how):
        old, new = self.model.get_submodule(name), nn.Linear(4, 4)
        setattr(self.model, name, new)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["params"] = [p for p in group["params"] if p is not old.weight and p is not old.bias]
        for optimizer in self.optimizers:
            for parameter in old.parameters():
                optimizer.state.pop(parameter, None)
        self.optimizers = [x for x in self.optimizers if any(group["params"] for group in x.param_groups)]
        self._take_in(new, how if self.optimizers else "rebuild")

    def _take_in(self, layer, how):
        if how == "rebuild":
            self.rebuild("sgd", False)
        elif how == "add a group":
            self.optimizers[0].add_param_group({"params": list(layer.parameters())})
        else:
            self.optimizers.append(OPTIMIZERS["sgd"](layer.parameters()))

    def set_scale(self, scale):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)

    def evaluate(self, has_gradients):
        with torch.set_grad_enabled(has_gradients):
            self.model.eval()(torch.ones(3, 4))
        self.model.train()

    def prepare(self, step):
        """Makes the step's changes and its batches, and notes the norm of a float64 shadow's gradients."""
        for method, *args in step.changes:
            getattr(self, method)(*args)
        batches = [torch.randn(5, 4) for _ in range(step.micro_batches)]
        batches[0][0, 0] *= math.nan if step.nan == "input" else 1
        shadow = Model().double()
        shadow.load_state_dict(self.model.state_dict())
        (sum(loss_of(shadow, x.double()) for x in batches) / len(batches)).backward()
        pairs = zip(shadow.parameters(), self.model.parameters(), strict=True)
        norm = math.sqrt(sum(twin.grad.square().sum().item() for twin, p in pairs if p.requires_grad))
        self.facts.append(Fact(step, math.nan if self._victim(step) is not None else norm, self.scaler.is_enabled()))
        self._before = [[p.clone() for p in held(x)] for x in self.optimizers]
        return batches

    def _victim(self, step):
        bias = self.model.get_submodule(step.nan).bias if step.nan in LAYERS else None
        return bias if bias is not None and bias.requires_grad else None

    def loss(self, step, x):
        loss, victim = loss_of(self.model, x), self._victim(step)
        return loss if victim is None else loss + (0 * victim.sum()).sqrt()

    def update(self, step):
        if step.is_taken:
            optimizers = [x for x in self.optimizers if is_training(x)]
            if step.clips:
                for optimizer in optimizers:
                    self.scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(self.trainable(), MAX_NORM)
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
        self.model.zero_grad()

    def note_outcome(self):
        for optimizer, before in zip(self.optimizers, self._before, strict=True):
            if is_training(optimizer):
                self.facts[-1].moved.append(not all(map(torch.equal, held(optimizer), before)))


def run_attached(world, steps, folder, is_given, observes):
    def attach():
        return monitorkit.attach(
            world.model, world.optimizers if is_given else None, "base", MONITORS, dir=folder, on_error="raise"
        )

    monitor = attach()
    try:
        for step in steps:
            if step.resumes:
                monitor.close()
                state, monitor = copy.deepcopy(monitor.state_dict()), attach()
                monitor.load_state_dict(state)
            for index, x in enumerate(world.prepare(step), 1):
                loss = world.loss(step, x) / step.micro_batches
                world.scaler.scale(loss).backward()
                if observes:
                    monitor.observe(loss, last=index == step.micro_batches)
            world.update(step)
            world.facts[-1].number = monitor._session._clock.train_step if observes or step.is_taken else None
            world.note_outcome()
    finally:
        monitor.close()


class _Module(LightningModule):
    def __init__(self, world, steps, is_declared):
        super().__init__()
        self.model, self.world, self.steps, self.is_declared = world.model, world, steps, is_declared

    def configure_optimizers(self):
        return self.world.optimizers

    def on_train_batch_start(self, index, _):
        self.batches = self.world.prepare(self.steps[index])
        self.world.facts[-1].number = index
        if self.is_declared:
            self.trainer.optimizers = list(self.world.optimizers)

    def on_train_batch_end(self, *_):
        self.world.note_outcome()


class _Manual(_Module):
    automatic_optimization = False

    def training_step(self, index, _):
        world, step = self.world, self.steps[index]
        for x in self.batches:
            self.manual_backward(world.scaler.scale(world.loss(step, x) / step.micro_batches))
        world.update(step)


class _Automatic(_Module):
    """It has one optimizer, and the Trainer does the scaling and the clipping."""

    def training_step(self, index, _):
        step = self.steps[index]
        is_fused = self.world.optimizers[0].defaults.get("fused")  # which Lightning refuses to clip under a scaler
        self.trainer.gradient_clip_val = MAX_NORM if step.clips and not is_fused else None
        with torch.autocast("cpu", enabled=False):
            losses = [self.world.loss(step, x) for x in self.batches]
        return sum(losses) / len(losses) if step.is_taken else None

    def on_train_batch_start(self, index, _):
        super().on_train_batch_start(index, _)
        self.trainer.precision_plugin.scaler = self.world.scaler if self.world.scaler.is_enabled() else None


def run_in_lightning(world, steps, folder, is_manual, is_declared):
    ends = [index for index, step in enumerate(steps) if step.resumes and index] + [len(steps)]
    start, checkpoint = 0, None
    for end in ends:
        orchestrator = monitorkit.MonitorOrchestrator.from_preset("base", MONITORS, dir=folder, on_error="raise")
        plugins = [] if is_manual else [MixedPrecision("16-mixed", "cpu", scaler=world.scaler)]
        trainer = make_trainer(orchestrator, plugins=plugins, max_epochs=ends.index(end) + 1)
        module = (_Manual if is_manual else _Automatic)(world, steps, is_declared or not is_manual)
        trainer.fit(module, loader(list(range(start, end))), ckpt_path=checkpoint)
        trainer.optimizers = list(world.optimizers)
        trainer.save_checkpoint(checkpoint := folder / "last.ckpt")
        start = end
