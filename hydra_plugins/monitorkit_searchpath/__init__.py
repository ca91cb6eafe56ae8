"""Offers monitorkit's config groups to every Hydra app in the environment, unless `MONITORKIT_HYDRA=off` is set."""

import os

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from monitorkit.config import composition
from monitorkit.config.groups import LOCATION, PROVIDER
from monitorkit.config.groups import ShippedGroups as ShippedGroups  # Hydra registers the sources that it finds here


def _is_on() -> bool:
    return os.environ.get("MONITORKIT_HYDRA", "").strip().lower() not in ("off", "0", "false", "no")


class MonitorkitSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if _is_on():
            search_path.append(PROVIDER, LOCATION)


# On import, since a launcher's worker composes its job with a search path that was made in another process.
if _is_on():
    composition.install()
