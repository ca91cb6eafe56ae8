"""Where the exported Hydra groups are. Every Hydra app imports this through the plugin, so it stays light."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries `conf/` inside the package; an editable install leaves it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
