"""The shipped YAML files, as a config source of Hydra's."""

import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import ClassVar

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from monitorkit.paths import CONF_DIR

PROVIDER = "monitorkit"
LOCATION = f"monitorkit://{CONF_DIR}"
TUNED = "_monitorkit_tuned_"


def shipped(group: str) -> list[str]:
    """The names in `monitors`, or in `monitorkit`, which holds the presets."""
    return sorted(file.stem for file in (CONF_DIR / group).glob("*.yaml"))


def resembles_a_monitor(name: object) -> bool:
    """Whether this is a shipped monitor or a slip of the pen away from one."""
    if not isinstance(name, str):
        return False
    if "/" in name:  # a variant, or the name of a metric, such as `train/loss`
        return (CONF_DIR / "monitors" / f"{name}.yaml").is_file()
    return bool(get_close_matches(name.lower(), shipped("monitors"), cutoff=0.8))


class ShippedGroups(ConfigSource):
    """The groups `monitors` and `monitorkit`. Hydra copies its sources for each composition.

    Attributes:
        are_visible: While it is false, the files can be loaded by name, but the groups do not seem to exist. Hydra
            then takes `monitors=...` for a plain key, and lists none of ours in `--help` or `glob(*)`.
        is_plain_folder: `composition` has found nothing to wrap, so these are only files on the search path.
        was_named: Whether this composition has asked for one of the files.
        tuned: What the config named `TUNED`, which is no file, holds in this composition.
    """

    are_visible: ClassVar[bool] = True
    is_plain_folder: ClassVar[bool] = False

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.was_named = False
        self.tuned: DictConfig | None = None

    @staticmethod
    def scheme() -> str:
        return "monitorkit"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        is_visible = self.are_visible or config_path == "monitorkit"  # that name is nobody else's
        return is_visible and Path(self.path, config_path.lstrip("/")).is_dir()

    def is_config(self, config_path: str) -> bool:
        exists = self.tuned is not None if config_path == TUNED else self._file(config_path).is_file()
        self.was_named |= exists or config_path.startswith("monitorkit/")
        return exists

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path == TUNED and self.tuned is not None:
            return ConfigResult(self.provider, self.full_path(), self.tuned, header={"package": "_global_"})
        if self.is_plain_folder:
            warnings.warn(
                "monitorkit does not know this version of Hydra. An experiment may replace the presets that you name, "
                "and an appended group may reset tuned values: check with `--cfg job`.",
                stacklevel=1,
            )
        text = self._file(config_path).read_text("utf-8")
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(text), self._get_header_dict(text))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for entry in Path(self.path, config_path).iterdir():
            if results_filter in (None, ObjectType.GROUP if entry.is_dir() else ObjectType.CONFIG):
                names.add(entry.stem)
        return sorted(names)

    def _file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.lstrip('/').removesuffix('.yaml')}.yaml")
