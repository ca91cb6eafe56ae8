"""A small model and a quiet real Trainer."""

from collections import defaultdict

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import monitorkit
from monitorkit import MonitorOrchestrator


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, width)
        self.act = nn.ReLU()

    def forward(self, x):
        return x + self.act(self.fc(self.norm(x)))


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Linear(4, width)
        self.h = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.h(self.stem(x)))


class Task(LightningModule):
    """Regresses `net(x)` to one."""

    def __init__(self, net=Net, optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01)):
        super().__init__()
        torch.manual_seed(0)
        self.net = net()
        self.make_optimizer = optimizer

    def loss(self, batch):
        return (self.net(batch).float() - 1).pow(2).mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class TwoOptimizers(Task):
    """Alternates like a GAN: each backward also leaves gradients on the other optimizer's parameters."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def parts(self):
        return [*self.net.stem.parameters(), *self.net.h.parameters()], list(self.net.head.parameters())

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [self.make_optimizer(part) for part in self.parts()]


def batches(count=20, shape=(6, 4), seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def loader(data):
    return DataLoader(data, batch_size=None)


def with_scaler(**options):
    return [MixedPrecision("16-mixed", "cpu", scaler=torch.amp.GradScaler("cpu", **{"init_scale": 256.0} | options))]


def make_trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
    return Trainer(callbacks=list(callbacks), **quiet | options)


def series(folder):
    """A record as {key: {step: value}}. No key may have two values at one step."""
    table = defaultdict(dict)
    for row in monitorkit.load(folder):
        key = f"{row['monitor']}/{row['stat']}/{row['group']}"
        assert row["step"] not in table[key], f"{key} was recorded twice at step {row['step']}"
        table[key][row["step"]] = row["value"]
    return dict(table)


def fit(monitors, task=None, data=None, *, val=None, callbacks=(), on_error="raise", ckpt_path=None, **options):
    """Trains with the monitors, and returns the record as `series`."""
    orchestrator = MonitorOrchestrator(monitors, on_error=on_error) if isinstance(monitors, dict) else monitors
    trainer = make_trainer(orchestrator, *callbacks, **options)
    data = batches() if data is None else data
    trainer.fit(task or Task(), loader(data), val and loader(val), ckpt_path=ckpt_path)
    return series(orchestrator.run_dir)


class Spy(Callback):
    """Collects `look(module)` at every call of a hook."""

    def __init__(self, hook, look):
        self.seen = []
        setattr(self, hook, lambda trainer, module, *args, **kwargs: self.seen.append(look(module)))


def weights(module):
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def steps_of(self, key):
        return [step for step, row in self.rows if key in row]


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "monitorkit" and r.levelname == "WARNING"]


def tensors_of(task, name, source="output"):
    """A list that a plain hook fills with copies of a module's inputs or outputs."""
    seen = []
    module = task.get_submodule(name)
    if source == "input":
        module.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach().clone()))
    else:
        module.register_forward_hook(lambda module, args, output: seen.append(output.detach().clone()))
    return seen


def validate(monitors, task, data, **options):
    orchestrator = MonitorOrchestrator(monitors, **{"on_error": "raise"} | options)
    make_trainer(orchestrator).validate(task, loader(data), verbose=False)
    return orchestrator


class Passes(Task):
    """Validation sends each batch through `probe` unchanged, so that a test chooses the activations."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Identity()

    def validation_step(self, batch, batch_idx):
        self.probe(batch["x"] if isinstance(batch, dict) else batch)
