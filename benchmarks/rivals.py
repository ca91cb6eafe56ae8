"""The other ways to watch gradients, each as a callback that takes its numbers to the Trainer's W&B run."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import grad_norm
from torch import Tensor, nn

from benchmarks.rig import BeforeStep, gradients, on_gradients


def _named_gradients(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, parameter.grad) for name, parameter in module.named_parameters() if parameter.grad is not None)


def _log(module: LightningModule, row: Mapping[str, float]) -> None:
    assert module.logger is not None
    module.logger.log_metrics(dict(row), step=module.global_step)


def _lightning_norms(module: LightningModule) -> None:
    module.log_dict(grad_norm(module, norm_type=2))


def _total_norm(module: LightningModule) -> None:
    _log(module, {"total_norm": torch.nn.utils.get_total_norm(gradients(module)).item()})


def _plain_loop(module: LightningModule) -> None:
    row = {}
    for name, gradient in _named_gradients(module):
        magnitudes = gradient.abs()
        row[f"l2/{name}"] = gradient.norm().item()
        row[f"absmean/{name}"] = magnitudes.mean().item()
        row[f"absmax/{name}"] = magnitudes.max().item()
    _log(module, row)


class WandbWatch(BeforeStep):
    """`wandb.watch` on aliases of the parameters, so that its hooks fire here and not unseen within the backward."""

    def __init__(self, every: int = 1) -> None:
        super().__init__(self._fire_hooks, every)
        self._aliases = nn.ParameterList()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(trainer.logger, WandbLogger)
        self._aliases.extend(nn.Parameter(parameter.detach()) for parameter in pl_module.parameters())
        trainer.logger.experiment.watch(self._aliases, log="gradients", log_freq=1)

    def _fire_hooks(self, module: LightningModule) -> None:
        # A backward that has nothing to compute, and only hands each alias its gradient.
        aliases = list(self._aliases)
        torch.autograd.grad(aliases, aliases, gradients(module))


class NvidiaInspect(BeforeStep):
    """The `LogTensorStats` feature of nvdlfw-inspect, with all six of its stats."""

    def __init__(self, every: int = 1) -> None:
        super().__init__(self._inspect, every)
        self._api = import_module("nvdlfw_inspect.api")
        self._row: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stats = ["min", "max", "mean", "std", "l1_norm", "l2_norm"]
        feature = {"enabled": True, "tensors": ["grad"], "stats": stats, "freq": 1}
        section = {"enabled": True, "layers": {"layer_name_regex_pattern": ".*"}, "LogTensorStats": feature}
        self._folder = tempfile.TemporaryDirectory()
        config = Path(self._folder.name, "config.yaml")
        config.write_text(json.dumps({"gradients": section}))
        # Its loggers must inherit from this class, which cannot be named until the package is known to be there.
        logger = type("Row", (import_module("nvdlfw_inspect.logging").BaseLogger,), {"log_scalar": self._note})
        self._api.initialize(str(config), statistics_logger=logger(), log_dir=self._folder.name)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._api.end_debug()
        self._folder.cleanup()

    def _note(self, name: str, value: Tensor, iteration: int) -> None:
        self._row[name] = value.item()

    def _inspect(self, module: LightningModule) -> None:
        self._row = {}
        for name, gradient in _named_gradients(module):
            self._api.log_tensor_stats(name, tensor=gradient, tensor_name="grad", skip_reduction=True)
        assert self._row, "nvdlfw-inspect matched no tensor"
        self._api.step()
        _log(module, self._row)


class Peer(NamedTuple):
    """
    Attributes:
        callback: Makes the peer's callback from how often it is due.
        monitor: The monitor that does the same job.
    """

    name: str
    callback: Callable[[int], Callback]
    monitor: dict[str, Any]
    package: str = "torch"

    @property
    def is_installed(self) -> bool:
        return find_spec(self.package) is not None


PEERS = (
    Peer("wandb.watch", WandbWatch, on_gradients("histogram", group_by="tensor")),
    Peer(
        "Lightning's grad_norm with log_dict",
        partial(BeforeStep, _lightning_norms),
        on_gradients("l2", group_by=["total", "tensor"]),
    ),
    Peer("get_total_norm", partial(BeforeStep, _total_norm), on_gradients("l2", group_by="total")),
    Peer(
        "nvdlfw-inspect",
        NvidiaInspect,
        on_gradients("min", "max", "mean", "std", "l1", "l2", group_by="tensor"),
        package="nvdlfw_inspect",
    ),
    Peer(
        "a per-tensor loop",
        partial(BeforeStep, _plain_loop),
        on_gradients("l2", "absmean", "absmax", group_by="tensor"),
    ),
)
