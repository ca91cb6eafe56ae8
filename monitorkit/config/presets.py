"""Composing presets without touching the Hydra app that may be running."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf

from monitorkit.config import composition, values
from monitorkit.config.groups import LOCATION, PROVIDER, shipped
from monitorkit.errors import ConfigError, Fault, suggest


def compose_presets(names: str | Sequence[str], overrides: str | Sequence[str], every: Any = None) -> dict[str, Any]:
    """The arguments of the orchestrator that `+monitorkit=[names]` and the overrides describe."""
    names, overrides = ([x] if isinstance(x, str) else list(x) for x in (names, overrides))
    known = shipped("monitorkit")
    if faults := [Fault("preset", name, f"unknown. {suggest(name, known)}") for name in names if name not in known]:
        raise ConfigError.listing(faults)
    settings = [f"+monitorkit=[{','.join(names) or 'base'}]"]
    with suppress(ValueError):  # a bad value is listed with the config's other faults
        settings.append(f"monitorkit.every={values.integer(1)(every)}")
    # Hydra's public `initialize` would replace the global instance and the running job's name.
    loader = ConfigLoaderImpl(_search_path())
    try:
        cfg = loader.load_configuration(None, [*settings, *overrides], RunMode.RUN, from_shell=False)
    except HydraException as error:
        raise ConfigError(f"monitorkit could not apply the overrides {overrides}: {error}") from error
    arguments: Any = OmegaConf.to_container(cfg.callbacks.monitorkit, resolve=True)
    del arguments["_target_"]
    return arguments


def _search_path() -> Any:
    """Other packages' groups, and ours even where the plugin is switched off."""
    composition.install()
    path = create_config_search_path(None)
    if all(element.provider != PROVIDER for element in path.get_path()):
        path.prepend(PROVIDER, LOCATION, anchor="schema")
    return path
