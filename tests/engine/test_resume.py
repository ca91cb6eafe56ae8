"""Given the same tensors, a resumed run logs and decides what the uninterrupted one does."""

import math
import shutil
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from monitorkit import MonitorError, MonitorOrchestrator
from tests.support.faults import Scripted, fired_at, script
from tests.support.training import fit, loader, make_trainer, series, warnings_in, with_scaler

SIZES = [1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 90, math.inf, 2, 50, 50, 50, 50, 50, 51, 50, 50, 52, 50]
GRAD = {"source": "grad", "every": 1}
GUARD = GRAD | {
    "stats": ["l2_ratio", "l1_ema", "l2_avg"],
    "window": 4,
    "when": {"stat": "l2_ratio", "above": 5, "max_consecutive": 3},
    "then": "skip_step",
}
MONITORS = {
    "guard": GUARD,
    "patient": GRAD | {"stats": "l2", "when": {"above": 10, "patience": 3}},
    "epoch": GRAD | {"stats": ["max", "p75", "count"], "over": "epoch"},
    "mean": GRAD | {"stats": "count", "over": "run", "reduce": "mean"},
    "channels": GRAD | {"stats": "count", "channel_dim": 0, "over": "run"},
    "amp": {"source": "run", "stats": ["skipped_steps", "lr"], "every": 5},
    "validation": {"source": "param", "stats": "l2_ema", "hook": "on_validation_end"},
}


class ByStep(Scripted):
    """Lightning restarts the data on a resume, so the gradients go by the step."""

    def __init__(self):
        super().__init__(partial(torch.optim.SGD, lr=1e-3))

    def training_step(self, batch, batch_idx):
        return self.loss(script(SIZES[self.global_step])[0])


def run(monitors, folder, *, save=False, **options):
    orchestrator, task = MonitorOrchestrator(monitors, dir=folder, on_error="raise"), ByStep()
    saver = [ModelCheckpoint(folder.parent, "{step}", every_n_train_steps=1, save_top_k=-1)] * save
    trainer = make_trainer(orchestrator, *saver, max_epochs=3, plugins=with_scaler(), enable_checkpointing=save)
    trainer.fit(task, loader(script(*[0] * 8)), loader(script(1)), **options)
    return orchestrator, task.net["w"].tolist()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, *run(MONITORS, folder / "launches", save=True)


pytestmark = pytest.mark.filterwarnings("ignore:.*(resuming from a checkpoint|Be aware that when using)")


@pytest.mark.parametrize("step", [3, 8, 12, 13, 15, 17])
def test_a_resume_is_seamless(whole, tmp_path, step):
    folder, uninterrupted, weights = whole
    checkpoint = folder / f"step={step}.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["MonitorOrchestrator"]["version"] == 1
    resumed, resumed_weights = run(MONITORS, tmp_path, ckpt_path=checkpoint)
    expected = {key: pytest.approx(values, nan_ok=True) for key, values in series(uninterrupted.run_dir).items()}
    for key, values in series(resumed.run_dir).items():
        # Resuming from an epoch's last batch, Lightning leaves out that epoch's validation.
        assert values == expected.pop(key) or (step == 8 and key.startswith("validation")), key
    assert not expected
    assert fired_at(resumed) == [fired for fired in fired_at(uninterrupted) if fired >= step]
    assert resumed_weights == weights


def test_monitors_may_be_added_removed_or_changed(whole, tmp_path, caplog):
    monitors = {
        "guard": GUARD | {"window": 2, "when": GUARD["when"] | {"above": 99}},
        "epoch": MONITORS["epoch"] | {"stats": "rms"},
        "patient": MONITORS["patient"] | {"source": "param"},
        "new": GRAD | {"stats": "l2_avg"},
    }
    record = series(run(monitors, tmp_path, ckpt_path=whole[0] / "step=9.ckpt")[0].run_dir)
    assert record["guard/l2_avg/total"][9] == 2.5
    assert min(record["new/l2_avg/total"]) == 10
    assert "start afresh: patient" in warnings_in(caplog)[0]


def test_a_checkpoint_without_state_and_one_from_the_future(whole, tmp_path):
    checkpoint = torch.load(whole[0] / "step=9.ckpt", weights_only=True)
    checkpoint["callbacks"]["MonitorOrchestrator"]["version"] = 99
    torch.save(checkpoint, tmp_path / "future.ckpt")
    with pytest.raises(MonitorError, match="Upgrade monitorkit"):
        run(MONITORS, tmp_path, ckpt_path=tmp_path / "future.ckpt")
    del checkpoint["callbacks"]["MonitorOrchestrator"]
    torch.save(checkpoint, tmp_path / "plain.ckpt")
    assert (
        min(series(run(MONITORS, tmp_path, ckpt_path=tmp_path / "plain.ckpt")[0].run_dir)["guard/l2_avg/total"]) == 10
    )


def test_the_launches_can_be_moved_together_and_a_lost_one_is_named(tmp_path):
    monitors = {"m": GRAD | {"stats": "l2"}}
    first, _ = run(monitors, tmp_path / "a", save=True)
    first_name = first.run_dir.name
    run(monitors, tmp_path / "a", ckpt_path=tmp_path / "step=5.ckpt")
    (tmp_path / "a").rename(tmp_path / "b")
    assert list(series(tmp_path / "b")["m/l2/total"]) == list(range(24))
    shutil.rmtree(tmp_path / "b" / first_name)
    with pytest.warns(UserWarning, match="steps before 5 are missing"):
        assert list(series(tmp_path / "b")["m/l2/total"]) == list(range(5, 24))


def test_a_trainer_that_fits_again_goes_on_and_a_new_one_does_not():
    orchestrator, task = MonitorOrchestrator({"m": GRAD | {"stats": "l2_avg"}}), Scripted()
    trainer = make_trainer(orchestrator)
    trainer.fit(task, loader(script(1, 3)))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, loader(script(1, 3)))
    assert series(orchestrator.run_dir) == {"m/l2_avg/total": pytest.approx({1: 1, 2: 2, 3: 5 / 3})}
    assert fit(orchestrator, Scripted(), script(7, 7)) == {"m/l2_avg/total": {1: 7}}
