"""Where things are: the exported Hydra groups, and the objects that a config names by import path."""

from importlib import import_module
from pathlib import Path
from typing import Any

from monitorkit.errors import suggest

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries `conf/` inside the package; an editable install leaves it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def import_object(path: str, noun: str) -> Any:
    """The object at `module:name`. Raises `ValueError` with what there is instead of that `noun`."""
    module_name, _, name = path.strip().partition(":")
    try:
        module = import_module(module_name)
    except Exception as error:
        raise ValueError(f"cannot import {module_name} ({type(error).__name__}: {error})") from None
    if not hasattr(module, name):
        others = [key for key in vars(module) if not key.startswith("_")]
        raise ValueError(f"{module_name} has no {noun} {name}. {suggest(name, others, 8)}")
    return getattr(module, name)
