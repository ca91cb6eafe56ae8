"""python recipes/instability.py

Sweeps the learning rate of a small GPT with and without qk-layernorm, watched by the `stability` preset, and plots the
final loss against the rate and each signal against the step. It needs `matplotlib`. Some variations:

    python recipes/instability.py model.lr=1e-2,3e-1
    python recipes/instability.py model.qk_layernorm=true model.z_loss=0,1e-4
    python recipes/instability.py model.qk_layernorm=true model.eps=1e-8,1e-2
"""

import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import lightning as L
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.types import RunMode
from hydra.utils import instantiate
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from omegaconf import DictConfig

import monitorkit


class Signal(NamedTuple):
    title: str
    worst: Callable[[Iterable[float]], float]  # of a step's layers
    scale: str


SIGNALS = {
    "attention_logits": Signal("largest attention logit", max, "log"),
    "log_z": Signal("log Z", max, "linear"),
    "grad_rms_vs_eps": Signal("gradient RMS / eps, lowest layer", min, "log"),
    "attention_entropy": Signal("attention entropy, lowest layer", min, "linear"),
    "update_ratio": Signal("update / weight RMS, highest block", max, "log"),
    "adam_rms": Signal("Adam's RMS, highest block", max, "linear"),
    "residual_growth": Signal("residual RMS, highest block", max, "log"),
}


class Job(NamedTuple):
    variant: list[str]  # its overrides, the rate aside
    lr: float
    loss: float
    signals: dict[str, list[tuple[int, float]]]


def train(cfg: DictConfig) -> tuple[float, Path | None]:
    """The final validation loss, and the folder of monitorkit's record."""
    L.seed_everything(cfg.seed, verbose=False)
    orchestrator = instantiate(cfg.callbacks.monitorkit)
    trainer = instantiate(cfg.trainer, _partial_=True)(callbacks=[orchestrator])
    trainer.fit(instantiate(cfg.model), instantiate(cfg.data))
    return float(trainer.callback_metrics.get("val/loss", "nan")), orchestrator.run_dir


def worst_layers(rows: Iterable[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """Each signal's steps and values."""
    readings: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["monitor"] in SIGNALS and row["stat"] != "fired":
            readings[row["monitor"]][row["step"]].append(row["value"])
    return {
        name: [(step, SIGNALS[name].worst(values)) for step, values in steps.items()]
        for name, steps in readings.items()
    }


def plot(jobs: Sequence[Job]) -> Figure:
    """A colour per rate, and a line style per variant."""
    shared = set.intersection(*(set(job.variant) for job in jobs))
    variants: dict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: (job.variant, job.lr)):
        variants[" ".join(override for override in job.variant if override not in shared)].append(job)
    rates = sorted({job.lr for job in jobs})
    colours = {lr: colormaps["plasma"](place / len(rates)) for place, lr in enumerate(rates)}

    figure = Figure(figsize=(14, 6.5), layout="constrained")
    losses, *panels = figure.subplots(2, 4).flat
    losses.set(title="final validation loss", xlabel="learning rate", xscale="log")
    for axes, signal in zip(panels, SIGNALS.values(), strict=True):
        axes.set(title=signal.title, xlabel="step", yscale=signal.scale)
    for (label, own), style in zip(variants.items(), cycle(["-", "--", ":", "-."])):
        losses.plot([job.lr for job in own], [job.loss for job in own], f"ko{style}", label=label)
        for job in own:
            for axes, name in zip(panels, SIGNALS, strict=True):
                if points := job.signals.get(name):
                    axes.plot(*zip(*points, strict=True), style, color=colours[job.lr], linewidth=1)
    key = [Line2D([], [], color=colour, label=f"rate {lr:g}") for lr, colour in colours.items()]
    figure.legend(handles=key + losses.get_legend_handles_labels()[0], loc="outside lower center", ncols=5)
    return figure


@hydra.main(config_path="conf", config_name="instability", version_base="1.3")
def main(cfg: DictConfig) -> None:
    # The data is in memory, where workers would only slow it down.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch deprecates
    try:
        loss, run_dir = train(cfg)
    except (monitorkit.ConfigError, monitorkit.MonitorError) as error:
        if isinstance(error, monitorkit.MonitorError) and HydraConfig.get().mode == RunMode.MULTIRUN:
            raise  # Hydra marks the job as failed and goes on to the next, which an exit would not let it
        sys.exit(str(error))
    except InstantiationException as error:
        if not isinstance(error.__cause__, ValueError):
            raise
        sys.exit(f"Bad config: {error.__cause__}")
    if run_dir is None:  # a dry run writes nothing
        return

    launch = HydraConfig.get()
    variant = [override for override in launch.overrides.task if not override.startswith("model.lr=")]
    job = Job(variant, cfg.model.lr, loss, worst_layers(monitorkit.load(run_dir)))
    Path(launch.runtime.output_dir, "job.json").write_text(json.dumps(job._asdict()))

    # Every job draws all that have ended, so a sweep that is cut short has its plot too.
    sweep = Path(launch.sweep.dir if launch.mode == RunMode.MULTIRUN else launch.runtime.output_dir).absolute()
    plot([Job(**json.loads(path.read_text())) for path in sweep.rglob("job.json")]).savefig(sweep / "sweep.png", dpi=80)
    print(f"Final loss {loss:.3f}. The plot: {sweep / 'sweep.png'}")


if __name__ == "__main__":
    main()
