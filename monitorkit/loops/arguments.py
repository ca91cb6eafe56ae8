"""From what a user passes to any of the loops' entry points, to a config."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from omegaconf import DictConfig

from monitorkit.config.parse import parse_config
from monitorkit.config.presets import compose_presets
from monitorkit.config.spec import Config, Options
from monitorkit.errors import abridge, suggest
from monitorkit.loops import hydra_job
from monitorkit.messages import log

OPTIONS = [field.name for field in fields(Options)]


def config_of(
    monitors: Any, presets: str | Sequence[str], overrides: str | Sequence[str], options: Mapping[str, Any]
) -> Config:
    """The presets' monitors and the given ones. Options that are not given are the overrides', or the Hydra job's."""
    for name in options.keys() - OPTIONS:
        raise TypeError(f"There is no option {name}. {suggest(name, OPTIONS)}")
    inherited: dict[str, Any] = {}
    if presets or overrides:
        inherited = compose_presets(presets, overrides, options.get("every"))
        monitors = {**inherited.pop("monitors"), **(monitors or {})}
    if job := hydra_job.current():
        is_jobs = job.asks_for(monitors)
        job.is_claimed |= is_jobs
        if is_jobs or isinstance(monitors, DictConfig):
            of_job = {name: job.node[name] for name in OPTIONS if name in job.node and name not in options}
            inherited = of_job | without_defaults(inherited)
    return parse_config(monitors, inherited | dict(options))


def without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Values may be of any type until they are parsed, such as NumPy's, so they are compared as text."""
    given = {}
    for name, value in options.items():
        if str(value) not in (str(getattr(Options, name)), "[]"):
            given[name] = value
    return given


def warn_if_job_is_left_out(who: str) -> None:
    """For the loops that Lightning's entry point does not reach."""
    job = hydra_job.current()
    if job is not None and not (job.is_claimed or job.is_settled):
        job.is_settled = True
        log.warning(
            "%s runs the monitors that it was given, which are not those of this Hydra job (%s). "
            "To run the job's, pass it cfg.monitors.",
            who,
            abridge(job.monitor_names, 6),
        )
