"""The runs that some folders stand for, with the names and configs that Hydra left beside them."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monitorkit.report.load import find_record

_HYDRA = ".hydra"
_LEVELS = 4  # from a record up to its job's folder


class Member(NamedTuple):
    """One of the runs that are read together."""

    dir: Path
    name: str


def find_runs(dirs: Sequence[Path]) -> list[Member]:
    """A sweep's folder stands for its jobs. Each run is named by the overrides that set it apart, or by its folder."""
    folders = list(dict.fromkeys(folder for dir in dirs for folder in _jobs(dir)))
    if len(folders) == 1:
        return [Member(folders[0], str(folders[0]))]
    overrides = [_overrides(folder) for folder in folders]
    shared = set.intersection(*map(set, overrides))
    names = [" ".join(word for word in words if word not in shared) for words in overrides]
    uses = Counter(names)
    members = []
    for folder, name in zip(folders, names, strict=True):
        if not name:
            name = str(folder)
        elif uses[name] > 1:
            name = f"{name} ({folder})"
        members.append(Member(folder, name))
    return members


def _jobs(dir: Path) -> list[Path]:
    if _has_record(dir):
        return [dir]
    # `hydra.sweep.subdir` may be several folders deep.
    pattern = f"**/{_HYDRA}" if (dir / "multirun.yaml").is_file() else f"*/{_HYDRA}"
    jobs = sorted((path.parent for path in dir.glob(pattern)), key=_natural)
    if not (recorded := [job for job in jobs if _has_record(job)]):
        find_record(dir.absolute())  # says that there is none
    for job in jobs:
        if job not in recorded:
            warnings.warn(f"The job in {job} has no record, and is left out.", stacklevel=2)
    return recorded


def _has_record(dir: Path) -> bool:
    try:
        find_record(dir)
    except FileNotFoundError:
        return False
    return True


def _natural(path: Path) -> list[str | int]:
    """Job 10 comes after job 9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _overrides(dir: Path) -> list[str]:
    words = _hydra_file(find_record(dir.absolute()), "overrides.yaml")
    return [str(word) for word in words] if isinstance(words, list) else []


def hydra_config(record: Path) -> dict[str, Any] | None:
    """The config of the job that wrote a record, with its interpolations as they were written."""
    config = _hydra_file(record, "config.yaml")
    return config if isinstance(config, dict) else None


def _hydra_file(record: Path, name: str) -> object:
    from omegaconf import OmegaConf  # a single run has no need of it

    for folder in record.parents[:_LEVELS]:
        if (file := folder / _HYDRA / name).is_file():
            try:
                return OmegaConf.to_container(OmegaConf.load(file), resolve=False)
            except Exception:  # YAML's errors and OmegaConf's have no base in common
                warnings.warn(f"{file} cannot be read, and is left out.", stacklevel=2)
                break
    return None
