"""Makes `fixtures/` with the released code. They stand for users' files, so never remake them with later code.

From the repository's root:

    git worktree add --detach ../released 3bdc9d5
    cp -r tests/release ../released/tests/
    (cd ../released && OMP_NUM_THREADS=1 python -m tests.release.make_fixtures)
    cp -r ../released/tests/release/fixtures tests/release/

Every file is gzipped on its own:

| Path | Holds |
|---|---|
| `shipped/` | the launch of `run_shipped`: its record, channel and feature files, and incidents |
| `stateful/` | the launch of `run_stateful` that saved the checkpoint and ran on, and the launch that resumed from it |
| `stateful.ckpt` | that checkpoint |
| `shipped.json`, `stateful.json` | the monitors, what they logged, and what the release's commands said of the folder |
"""

import gzip
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

import monitorkit
from tests.release import program, reading

RELEASE = "3bdc9d5"
# In the past, so that a launch which a test adds is the latest.
FIRST, SECOND = "20200101-000000-000000", "20200102-000000-000000"


def _settle(launch, name):
    """The logs hold this machine's paths, and are no format."""
    for log in launch.glob("*.log"):
        log.unlink()
    return launch.rename(launch.with_name(name))


def _answers(folder):
    return {
        "values": reading.values(folder),
        "explain": reading.explained(folder),
        "verdicts": reading.verdicts(folder),
        "export": reading.exported(folder),
        "report": reading.reported(folder),
    }


def _make_shipped(root):
    folder = root / "shipped"
    _settle(program.run_shipped(folder), FIRST)
    (root / "shipped.json").write_text(json.dumps({"monitors": program.SHIPPED, **_answers(folder)}))


def _make_stateful(root):
    folder, path = root / "stateful", root / "stateful.ckpt"
    _settle(program.run_stateful(folder, save_to=path), FIRST)
    uninterrupted = reading.values(folder)

    checkpoint = torch.load(path, weights_only=True)
    checkpoint["callbacks"]["MonitorOrchestrator"]["launch"] = f"monitorkit/{FIRST}"
    torch.save(checkpoint, path)

    _settle(program.run_stateful(folder, resume_from=path), SECOND)
    answers = {"monitors": list(program.STATEFUL), "uninterrupted": uninterrupted, **_answers(folder)}
    (root / "stateful.json").write_text(json.dumps(answers))


def main():
    repository = Path(monitorkit.__file__).parents[1]
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "monitorkit", "conf"], cwd=repository).returncode:
        raise SystemExit(f"The monitorkit in {repository} is not that of {RELEASE}.")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        _make_shipped(root)
        _make_stateful(root)
        shutil.rmtree(reading.FIXTURES, ignore_errors=True)
        for file in filter(Path.is_file, root.rglob("*")):
            content = file.read_bytes()
            assert not any(bytes(path) in content for path in (root, repository)), f"{file} holds a local path"
            target = reading.FIXTURES / f"{file.relative_to(root)}.gz"
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    main()
