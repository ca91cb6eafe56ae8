"""python recipes/train.py

Trains a small byte-level GPT on Python's own help text, watched by the `health` preset. Some variations:

    python recipes/train.py monitors=[grad_norm,param_norm] monitors.grad_norm.every=5
    python recipes/train.py monitorkit.every=1 data.path=book.txt logger=csv
    python recipes/train.py experiment=clipping
    python recipes/train.py trainer=fsdp
    python recipes/train.py callbacks.monitorkit.dry_run=true
    python recipes/train.py --multirun model.lr=1e-3,1e-2
"""

import netrc
import os
import shlex
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hydra
import lightning as L
import rich
import torch
import wandb
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from rich.table import Column, Table

import monitorkit


def train(cfg: DictConfig) -> None:
    L.seed_everything(cfg.seed, verbose=False)
    data = instantiate(cfg.data)
    model = instantiate(cfg.model)
    callbacks = {name: instantiate(callback) for name, callback in cfg.callbacks.items() if callback}
    trainer = instantiate(cfg.trainer, _partial_=True)(callbacks=list(callbacks.values()))
    for logger in trainer.loggers:
        logger.log_hyperparams({name: OmegaConf.to_object(cfg[name]) for name in ("model", "data")})

    trainer.fit(model, data)

    wandb_run = wandb.run and (Path(wandb.run.dir).parent if wandb.run.offline else wandb.run.url)
    # Lightning leaves the run open, and the next job of a multirun would log into it.
    wandb.finish()

    if trainer.is_global_zero and trainer.global_step > 0:
        run_dir = callbacks["monitorkit"].run_dir if "monitorkit" in callbacks else None
        if run_dir and (rows := monitorkit.load(run_dir)):
            if charted := [row for row in rows if "{monitor}/{stat}/{group}".format(**row) in trainer.callback_metrics]:
                rich.print("", last_readings(charted))
            print(f"\nReadings: {run_dir}")
            print(f"To draw:  monitorkit report {shlex.quote(str(run_dir))}")
        if wandb_run:
            print(f"W&B run:  {wandb_run}")
        print(f"Output:   {trainer.default_root_dir}")


def last_readings(rows: list[dict[str, Any]]) -> Table:
    """A line per stat, however deep the model is: its total, and the group where it is largest."""
    steps: dict[str, int] = {}
    readings: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for row in rows:
        if isinstance(row["value"], int | float):
            name = f"{row['monitor']}/{row['stat']}"
            steps[name] = row["step"]
            readings[name, row["step"]][row["group"]] = row["value"]

    numbers = (Column(header, justify="right") for header in ("step", "total", "largest"))
    table = Table(Column("Last readings", overflow="fold"), *numbers, "in", box=None, padding=(0, 2, 0, 0))
    for name, step in steps.items():
        groups = readings[name, step]
        total = f"{groups.pop('total'):.4g}" if "total" in groups else ""
        largest = max(groups, key=groups.__getitem__, default=None)
        table.add_row(name, str(step), total, f"{groups[largest]:.4g}" if largest else "", largest)
    return table


def wandb_mode() -> str:
    """The mode that W&B is set to, or `offline` where that mode would ask the user to log in."""
    settings = wandb.setup().settings
    if settings.mode in ("offline", "disabled") or settings.api_key or settings.identity_token_file:
        return settings.mode
    # `wandb login` saves its key in the netrc file. Asking W&B itself could mean a prompt or a request.
    default = Path.home() / ("_netrc" if os.name == "nt" else ".netrc")
    try:
        logins = netrc.netrc(os.environ.get("NETRC", default)).hosts
    except (OSError, netrc.NetrcParseError):
        return "offline"
    return settings.mode if urlsplit(settings.base_url).netloc in logins else "offline"


def process_count(accelerator: str) -> int:
    return 2 if accelerator == "cpu" else torch.cuda.device_count()


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    # The data is in memory, where workers would only slow it down.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch deprecates
    try:
        train(cfg)
    except (monitorkit.ConfigError, monitorkit.MonitorError) as error:
        if isinstance(error, monitorkit.MonitorError) and HydraConfig.get().mode == RunMode.MULTIRUN:
            raise  # Hydra marks the job as failed and goes on to the next, which an exit would not let it
        sys.exit(str(error))
    except InstantiationException as error:
        if not isinstance(error.__cause__, ValueError):
            raise
        sys.exit(f"Bad config: {error.__cause__}")
    finally:
        wandb.finish(exit_code=1)  # only a failed job still has its run open


if __name__ == "__main__":
    OmegaConf.register_new_resolver("wandb_mode", wandb_mode)
    OmegaConf.register_new_resolver("cuda_or_cpu", lambda: "cuda" if torch.cuda.is_available() else "cpu")
    OmegaConf.register_new_resolver("process_count", process_count)
    main()
