"""Puts monitorkit's config groups on the search path of every Hydra app in the environment."""

import copy
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.errors import ConfigCompositionException
from hydra.plugins.search_path_plugin import SearchPathPlugin

from monitorkit.patching import patched
from monitorkit.paths import CONF_DIR

_BASE = "monitorkit/base"


class MonitorkitSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="monitorkit", path=f"file://{CONF_DIR}")


def _compose(loader: Any, defaults: Any, repo: Any) -> Any:
    """`callbacks.monitorkit` cannot be merged into a list of `callbacks`, and no config can ask whether it is one.

    So a composition that has failed with monitorkit in it is tried again, with the callback at `monitorkit.callback`.
    """
    try:
        return _compose_as_written(loader, defaults, repo)
    except ConfigCompositionException:
        if not any(default.config_path == _BASE for default in defaults):
            raise
    load = loader._load_single_config

    def load_aside(default: Any, repo: Any) -> Any:
        loaded = load(default=default, repo=repo)
        if default.config_path == _BASE:
            loaded = copy.deepcopy(loaded)
            loaded.config.monitorkit.callback = loaded.config.pop("callbacks").monitorkit
        return loaded

    with patched(loader, "_load_single_config", load_aside):
        return _compose_as_written(loader, defaults, repo)


# Hydra runs a plugin's module anew at each scan, and the method must be wrapped only once.
_method: Any = ConfigLoaderImpl._compose_config_from_defaults_list
_compose_as_written = getattr(_method, "as_written", _method)
vars(_compose)["as_written"] = _compose_as_written
ConfigLoaderImpl._compose_config_from_defaults_list = _compose  # type: ignore[method-assign, assignment]
