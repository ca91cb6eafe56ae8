"""Installed away from the checkout, monitorkit works in a Hydra app that has never heard of it, and in other loops."""

import os
import shutil
import site

import pytest

import monitorkit
from tests.support.processes import REPO, run, run_python

APP = """
import hydra
import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1, bias=False)
        self.layer.weight.data = torch.tensor([[5.0, 12.0]])

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(cfg):
    callbacks = [hydra.utils.instantiate(callback) for callback in cfg.callbacks.values() if cfg.has_callbacks]
    trainer = L.Trainer(callbacks=callbacks, **cfg.trainer)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0]] * 10)))


if __name__ == "__main__":
    main()
"""
GRAD_NORM, PARAM_NORM = 5, 13  # the lengths of the input (3, 4) and of the weight (5, 12)

APP_CONFIG = """
has_callbacks: true
callbacks:
  timer:
    _target_: lightning.pytorch.callbacks.Timer
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: false
  enable_checkpointing: false
"""

# All launches share one process, which then imports torch once.
LAUNCHER = """
import runpy
import sys
from pathlib import Path

import hydra

target, checkout = map(Path, sys.argv[1:3])
loops = sys.argv[3:]
assert checkout not in [Path(entry).resolve() for entry in sys.path], sys.path

with hydra.initialize_config_dir(str(Path("configs").resolve()), version_base="1.3"):
    assert "grad_norm" in hydra.compose("train", ["+monitorkit=health"]).monitors
assert not {"torch", "lightning", "wandb"} & set(sys.modules), "the plugin must cost other Hydra apps nothing"

for command in [
    "train.py hydra.run.dir=monitor +monitors=[grad_norm]",
    "train.py hydra.run.dir=preset +monitorkit=health",
    "train.py hydra.run.dir=entry_point +monitorkit=health has_callbacks=false",
    *(f"loops.py {loop} --steps=2" for loop in loops),
]:
    sys.argv = command.split()
    runpy.run_path(str(Path(sys.argv[0]).resolve()), run_name="__main__")

for name, module in list(sys.modules.items()):
    if name.startswith(("monitorkit", "hydra_plugins.monitorkit")):
        assert Path(module.__file__).is_relative_to(target), module
"""

LOOPS = ["plain", "fabric", "accelerate", "transformers"]

PIP_OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]


def from_wheel(source):
    run_python("-m", "pip", "wheel", *PIP_OFFLINE, "--wheel-dir", source.parent, source)
    (wheel,) = source.parent.glob("monitorkit-*.whl")
    return wheel


def from_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Release")
    return f"git+{source.as_uri()}"


def install(tmp_path, requirement):
    """Returns the folder that holds the installed package."""
    source, target = tmp_path / "source", tmp_path / "target"
    for folder in ("monitorkit", "hydra_plugins", "conf", "recipes"):
        shutil.copytree(REPO / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / file, source)
    run_python("-m", "pip", "install", *PIP_OFFLINE, "--no-compile", "--target", target, requirement(source))
    shutil.rmtree(source)
    return target


@pytest.mark.parametrize("requirement", [from_wheel, from_git_url])
def test_monitors_and_presets_work_in_an_unedited_app_and_in_each_loop(tmp_path, requirement):
    target, app = install(tmp_path, requirement), tmp_path / "app"
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} - {"bin"} == {
        "monitorkit",
        "hydra_plugins",
    }
    assert {path.name for path in (target / "monitorkit/conf").iterdir()} == {"monitorkit", "monitors"}

    (app / "configs").mkdir(parents=True)
    (app / "configs/train.yaml").write_text(APP_CONFIG)
    (app / "train.py").write_text(APP)
    for recipe in ("loops.py", "data.py", "gpt.py"):
        shutil.copy(REPO / "recipes" / recipe, app)
    # -S skips the .pth file of the editable install, and PYTHONPATH brings back the dependencies alone.
    path = os.pathsep.join([str(target), *site.getsitepackages()])
    run_python("-S", "-c", LAUNCHER, target, REPO, *LOOPS, cwd=app, env={"PYTHONPATH": path})

    monitor, preset = (monitorkit.load(app / folder / "monitorkit") for folder in ("monitor", "preset"))
    assert {row["monitor"] for row in monitor} == {"grad_norm"}
    assert total_l2(monitor, "grad_norm") == pytest.approx({0: GRAD_NORM, 9: GRAD_NORM})
    assert total_l2(preset, "grad_norm") == pytest.approx({0: GRAD_NORM, 9: GRAD_NORM})
    assert total_l2(preset, "param_norm") == pytest.approx({0: PARAM_NORM, 9: PARAM_NORM})
    assert total_l2(monitorkit.load(app / "entry_point/monitorkit"), "grad_norm") == total_l2(preset, "grad_norm")
    for loop in LOOPS:
        assert total_l2(monitorkit.load(app / "outputs" / loop), "grad_norm")[0] > 0


def total_l2(rows, monitor):
    key = (monitor, "l2", "total")
    return {row["step"]: row["value"] for row in rows if (row["monitor"], row["stat"], row["group"]) == key}
