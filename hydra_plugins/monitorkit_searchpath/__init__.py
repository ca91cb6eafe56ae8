"""Puts monitorkit's config groups on the search path of every Hydra app in the environment."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from monitorkit.paths import CONF_DIR


class MonitorkitSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="monitorkit", path=f"file://{CONF_DIR}")
