"""`attach`: the monitors in a loop of one's own, also under Fabric and Accelerate."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from monitorkit.loops import wrappers
from monitorkit.loops.arguments import config_of, warn_if_job_is_left_out
from monitorkit.loops.attachment import Attachment
from monitorkit.loops.own import OwnLoop
from monitorkit.sinks.plain import FunctionSink, active_wandb_run, joining_sink

Monitors = str | Sequence[str] | Mapping[str, Any]


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    presets: Monitors,
    overrides: str | Sequence[str] = (),
    *,
    scaler: Any = None,
    step: Callable[[Any], Any] | None = None,
    log: Callable[[dict[str, float], int], object] | None = None,
    **options: Any,
) -> Attachment:
    """Monitors a loop of your own. Use the result as a context manager, and call its `observe` once a step.

    Args:
        model, optimizer: As the loop uses them: on their device, wrapped, and with any checkpoint loaded.
        presets: Their names, or each monitor's fields by its name, such as `cfg.monitors`.
        overrides: For presets, as on Hydra's command line.
        scaler: The loop's `GradScaler`. Fabric's and Accelerate's are found.
        step: A function from a batch to its loss, which the loop then calls as `monitor.step(batch)`. With it the
            autopsy and the doctor see the whole batch and the loss, and not only the model's own call.
        log: Takes a step's numbers by key, and the step. By default they go to the active W&B run, if there is one.
        **options: Those of `MonitorOrchestrator`, such as `dir`.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers or not all(map(wrappers.is_optimizer, optimizers)):
        raise TypeError("attach takes the model, then an optimizer or a list of them, then the presets")
    if not isinstance(presets, Mapping):
        config = config_of(None, presets, overrides, options)
    elif overrides:
        raise TypeError("overrides apply to presets; change the monitors' own fields instead")
    else:
        config = config_of(presets, (), (), options)
    warn_if_job_is_left_out("attach")
    run = active_wandb_run()
    sinks = [FunctionSink(log)] if log else [joining_sink(run)] if run else []
    return Attachment(config, OwnLoop(model, optimizers, scaler, step), sinks, config.options.dir or Path("monitorkit"))
