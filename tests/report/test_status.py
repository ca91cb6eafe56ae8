import io
import json
import subprocess
import sys
import threading
from math import nan
from pathlib import Path

import pytest

import monitorkit
from monitorkit import MonitorOrchestrator
from monitorkit.cli import main
from monitorkit.report.status import follow
from tests.report.records import END, finding, layout, monitor, values, write
from tests.support.processes import REPO, run_python
from tests.support.training import Spy, batches, fit

MONITORS = {"loss": monitor("run", "loss"), "rule": monitor("run", "loss"), "doctor": monitor("check", "leak")}
LOSS = layout("loss", ["loss"], ["total"])


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("monitorkit.report.status._POLL_SECS", 0.01)


def falling(*more):
    lines = [values(step, [8 - step]) for step in range(8)]
    others = layout("rule", ["loss"], ["total"], 1), values(8, [nan], id=1), layout("doctor", ["leak"], ["total"], 2)
    return write("run", LOSS, *lines, *others, values(0, [1], id=2), *more, monitors=MONITORS)


def append(record, text):
    with record.open("a") as file:
        file.write(text)


def test_it_prints_the_verdict_the_findings_and_one_trend_of_the_loss(capsys):
    falling(finding(8, "nonfinite"), END)
    main(["status", "run"])
    assert [line for line in capsys.readouterr().out.splitlines() if line] == [
        "WARNING  Found 1 warning. The guards skipped 1 step.",
        f"Step 8, finished. {Path('run').absolute()}",
        "warning: nonfinite",
        "  At step 8 it was bad.",
        "Checked: guard.",
        "loss        NaN  █▇▆▅▄▃▂▁!",
    ]


def test_json_is_strict_and_has_the_findings(capsys):
    falling(finding(3))
    main(["status", "run", "--json"])
    status = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (status["verdict"], status["state"], status["step"], status["skipped"]) == ("warning", None, 8, 1)
    assert status["findings"] == monitorkit.findings("run")
    assert status["numbers"] == {"loss": {"step": 8, "value": "nan", "trend": [*range(8, 0, -1), "nan"]}}


@pytest.mark.parametrize(
    ("severity", "failing"), [("note", []), ("warning", ["warning"]), ("error", ["warning", "error"])]
)
def test_the_exit_status_is_opt_in(severity, failing):
    write("run", finding(1, severity=severity))
    main(["status", "run"])
    codes = {}
    for level in ("warning", "error"):
        try:
            main(["status", "run", "--fail-on", level])
        except SystemExit as exit:
            codes[level] = exit.code
    assert codes == dict.fromkeys(failing, 3)


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("flags", [[], ["--follow"]])
def test_names_stay_text_on_an_ascii_console(monkeypatch, is_terminal, flags):
    falling(finding(3, "[red]größe\x1b[2J"), END)
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), encoding="ascii"))
    main(["status", "run", *flags])
    assert rb"[red]gr\xf6\xdfe\x1b[2J" in printed.getvalue()
    assert b"@#*+=-._!" in printed.getvalue()


def test_it_imports_nothing_heavy(tmp_path):
    falling()
    code = "import sys, monitorkit.cli; monitorkit.cli.main(); print({'torch', 'numpy', 'plotly'} & {*sys.modules})"
    assert run_python("-c", code, "status", tmp_path / "run", cwd=REPO).endswith("set()\n")


def test_following_waits_for_a_record_and_for_the_rest_of_a_line():
    looks = follow(Path("run"), timeout=None)
    assert next(looks) is None
    record = write("run", LOSS, values(0, [5]))
    assert next(looks).step == 0
    line = json.dumps(values(1, [4])) + "\n"
    append(record, line[:20])
    assert next(looks) is None
    append(record, line[20:] + json.dumps(END) + "\n")
    (last,) = looks
    assert last.numbers[0].trend == [5, 4]


def test_following_moves_on_to_a_launch_that_resumes_the_run():
    write("runs/1", LOSS, values(0, [5]), finding(0), values(1, [9]), finding(1, "undone"))
    looks = follow(Path("runs"), timeout=None)
    assert len(next(looks).assessment.findings) == 2
    record = write("runs/2")
    assert next(looks).step is None
    lines = {"type": "resume", "from": "runs/1", "step": 1}, LOSS, values(1, [4]), END
    append(record, "".join(json.dumps(line) + "\n" for line in lines))
    *_, last = looks
    assert (last.numbers[0].trend, [x.kind for x in last.assessment.findings]) == ([5, 4], ["spike"])


def test_a_timeout_ends_the_wait_for_a_killed_or_an_absent_run(capsys):
    with pytest.raises(SystemExit, match="There is no monitorkit record"):
        main(["status", "run", "--follow", "--timeout", "0.02"])
    falling()
    main(["status", "run", "--follow", "--timeout", "0.02"])
    printed = capsys.readouterr()
    assert printed.out.count("Step 8, with no end recorded") == 1
    assert "The run may have been killed" in printed.err


def test_another_process_follows_a_real_run_from_before_its_start_to_its_end(tmp_path):
    code = "import monitorkit.cli; monitorkit.cli.main()"
    command = [sys.executable, "-c", code, "status", tmp_path, "--follow", "--json", "--fail-on", "warning"]
    with subprocess.Popen(command, cwd=REPO, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        watchdog = threading.Timer(60, follower.kill)
        watchdog.start()
        try:
            assert "waiting for a record" in follower.stderr.readline()

            def wait_until_it_has_caught_up(module):
                while module.global_step == 3 and json.loads(follower.stdout.readline())["step"] != 2:
                    pass

            data = batches(6)
            data[4][0] = nan
            orchestrator = MonitorOrchestrator.from_preset("guarded", ["monitorkit.every=1"])
            fit(orchestrator, data=data, callbacks=[Spy("on_train_batch_start", wait_until_it_has_caught_up)])
            last = json.loads(follower.stdout.readlines()[-1])
            assert (follower.wait(), last["state"], last["step"]) == (3, "finished", 5)
            assert last["findings"] == monitorkit.findings(tmp_path)
        finally:
            watchdog.cancel()
            follower.kill()
