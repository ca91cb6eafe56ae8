"""The separate `pytorch_lightning` package has its own copy of every class."""

import sys

import pytest
import torch

from monitorkit import MonitorOrchestrator
from tests.support.training import batches, loader, series, warnings_in
from tests.support.wandb_file import read_run

pl = pytest.importorskip("pytorch_lightning")
del sys.modules[pl.__name__]  # the other tests stand for programs that never import it


@pytest.fixture(autouse=True)
def _imported(monkeypatch):
    monkeypatch.setitem(sys.modules, pl.__name__, pl)


def test_an_old_one_is_explained(monkeypatch, caplog):
    for version in ("2.6.0", "2.5.0.post0"):
        monkeypatch.setattr(pl, "__version__", version)
        MonitorOrchestrator()
    (warning,) = warnings_in(caplog)
    assert "pytorch_lightning 2.5.0.post0 refuses" in warning


@pytest.mark.skipif(pl.__version__.startswith("2.5."), reason="it refuses the callbacks of `lightning`")
def test_its_trainer_and_loggers_work(tmp_path):
    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.fc(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    orchestrator = MonitorOrchestrator.from_preset(["health", "guarded"], "+monitors=[histograms]", on_error="raise")
    logger = pl.loggers.WandbLogger(save_dir=tmp_path)
    pl.Trainer(callbacks=[orchestrator], logger=logger, max_epochs=1, accelerator="cpu").fit(
        Task(), loader(batches(10))
    )
    logger.experiment.finish()
    assert list(series(orchestrator.run_dir)["grad_norm/l2/total"]) == [0, 9]
    assert [step for step, _ in read_run(tmp_path).series("histograms/histogram/fc")] == [0, 9]
