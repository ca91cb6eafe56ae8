"""Composing a preset without touching the Hydra app that may be running."""

from collections.abc import Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf

from monitorkit.errors import ConfigError, Fault, suggest
from monitorkit.paths import CONF_DIR


def compose_presets(names: str | Sequence[str], overrides: str | Sequence[str]) -> dict[str, Any]:
    """The arguments of the orchestrator that `+monitorkit=[names]` and the overrides describe."""
    names, overrides = ([x] if isinstance(x, str) else x for x in (names, overrides))
    known = sorted(file.stem for file in (CONF_DIR / "monitorkit").glob("*.yaml"))
    if faults := [Fault("preset", name, f"unknown. {suggest(name, known)}") for name in names if name not in known]:
        raise ConfigError.listing(faults)
    # Hydra's public `initialize` would replace the global instance and the running job's name.
    loader = ConfigLoaderImpl(create_config_search_path(None))
    try:
        cfg = loader.load_configuration(
            None, [f"+monitorkit=[{','.join(names)}]", *overrides], RunMode.RUN, from_shell=False
        )
    except HydraException as error:
        raise ConfigError(f"monitorkit could not apply the overrides {list(overrides)}: {error}") from error
    arguments: Any = OmegaConf.to_container(cfg.callbacks.monitorkit, resolve=True)
    del arguments["_target_"]
    return arguments
