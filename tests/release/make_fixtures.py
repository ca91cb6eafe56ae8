"""Makes `fixtures/` with a release's code. They stand for users' files, so never remake them with later code.

From the repository's root, where RELEASE is 3bdc9d5 or e51a4e1:

    git worktree add --detach ../released RELEASE
    cp -r tests/release ../released/tests/
    (cd ../released && OMP_NUM_THREADS=1 python -m tests.release.make_fixtures RELEASE)
    cp -r ../released/tests/release/fixtures tests/release/

Every file is gzipped on its own. 3bdc9d5 wrote these, with `program`:

| Path | Holds |
|---|---|
| `shipped/` | the launch of `run_shipped`: its record, channel and feature files, and incidents |
| `stateful/` | the launch of `run_stateful` that saved the checkpoint and ran on, and the launch that resumed from it |
| `stateful.ckpt` | that checkpoint |
| `shipped.json`, `stateful.json` | the monitors, what they logged, and what the release's commands said of the folder |

e51a4e1 wrote these, in `second/`, with `second_program`. Paths in them have been made relative.

| Path | Holds |
|---|---|
| `attached/`, `attached.pt` | the launch of `attached`, whose incident has weights, and the state that it saved |
| `trained/` | the Trainer's `output_dir`, with a launch and a checkpoint |
| `doctored/` | a launch with the doctor's findings |
| `stateful.ckpt`, `model.pt` | the checkpoint of `run_stateful`, and a model that was pickled during a run |
| `answers.json` | what each launch logged, and what the release's commands said of it |
"""

import gzip
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

import monitorkit
from tests.release import program, reading

REPOSITORY = Path(monitorkit.__file__).parents[1]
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


def _make_first(root):
    _make_shipped(root)
    _make_stateful(root)


def _relaunch(file, state_in=lambda saved: saved):
    saved = torch.load(file, weights_only=True)
    state_in(saved)["launch"] = f"monitorkit/{FIRST}"
    torch.save(saved, file)


def _make_second(root):
    from tests.release import second_program  # the first release has no `attach`

    root /= "second"
    root.mkdir()
    _settle(second_program.attached(root / "attached", save_to=root / "attached.pt"), FIRST)
    _relaunch(root / "attached.pt", lambda saved: saved["monitor"])
    _settle(second_program.trained(root / "trained"), FIRST)
    shutil.rmtree(root / f"trained/checkpoint-{second_program.STEPS}")
    checkpoint = root / f"trained/checkpoint-{second_program.SAVED_AT}"
    (checkpoint / "training_args.bin").unlink()
    _relaunch(checkpoint / "monitorkit.pt")
    _settle(second_program.doctored(root / "doctored"), FIRST)
    with tempfile.TemporaryDirectory() as scratch:
        program.run_stateful(Path(scratch), save_to=root / "stateful.ckpt")
        second_program.pickle_model(scratch, root / "model.pt")
    _relaunch(root / "stateful.ckpt", lambda saved: saved["callbacks"]["MonitorOrchestrator"])

    for file in root.rglob("*.json*"):
        text = file.read_text()
        for folder in (root, REPOSITORY, sysconfig.get_path("purelib")):
            text = text.replace(f"{folder}/", "")
        file.write_text(text)
    answers = {}
    for run in ("attached", "trained", "doctored"):
        answers[run] = {"values": reading.values(root / run), "findings": reading.findings(root / run)}
    answers["attached"]["verdicts"] = reading.verdicts(root / "attached")
    (root / "answers.json").write_text(json.dumps(answers))


def main(release):
    make = {"3bdc9d5": _make_first, "e51a4e1": _make_second}[release]
    if subprocess.run(["git", "diff", "--quiet", release, "--", "monitorkit", "conf"], cwd=REPOSITORY).returncode:
        raise SystemExit(f"The monitorkit in {REPOSITORY} is not that of {release}.")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        make(root)
        for file in filter(Path.is_file, root.rglob("*")):
            content = file.read_bytes()
            assert not any(bytes(path) in content for path in (root, REPOSITORY)), f"{file} holds a local path"
            target = reading.FIXTURES / f"{file.relative_to(root)}.gz"
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
