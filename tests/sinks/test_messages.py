import logging
import sys

import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from monitorkit import MonitorOrchestrator
from tests.support.training import batches, fit

NOISY = {"m": {"source": "param", "stats": "count", "when": {"above": 1, "after": 1}}}
WARNING = "m: At step 1 the count of the weights was 225, above the limit of 1."


@pytest.mark.parametrize("bar", [RichProgressBar, TQDMProgressBar])
def test_a_message_is_shown_once_on_a_line_of_its_own_and_kept_in_the_files(tmp_path, capsys, bar):
    handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler(tmp_path / "app.log")]
    orchestrator = MonitorOrchestrator(NOISY)
    logging.root.handlers += handlers
    try:
        fit(orchestrator, data=batches(2), callbacks=[bar()], enable_progress_bar=True)
    finally:
        del logging.root.handlers[-2:]
        handlers[1].close()
    shown = [line for line in capsys.readouterr().out.splitlines() if "m: At step" in line]
    assert shown == [f"monitorkit: {WARNING}"]
    assert f"WARNING {WARNING}" in (orchestrator.run_dir / "rank0.log").read_text()
    assert WARNING in (tmp_path / "app.log").read_text()
    assert logging.getLogger("monitorkit").propagate
    assert not logging.getLogger("monitorkit").handlers
