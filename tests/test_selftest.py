"""`monitorkit selftest`, and the backend that `auto` takes from it."""

import json
import re
import subprocess
import sys

import pytest
import torch

from monitorkit.cli import main
from monitorkit.kernels import choice, stored
from monitorkit.selftest import table, trials

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_it_passes_here_and_prints_one_table(capsys):
    main(["selftest", "--device", "cpu", "--secs", "0"])
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text.splitlines()[0]
    assert len(re.findall(r"^\| .* \| ok, ", text, re.MULTILINE)) == 3
    assert re.findall(r"cost of (\w+) +\| [+-][\d.]+% of a \d+ ms step", text) == list(trials.PRESETS)
    assert not stored.file().exists()


def test_a_kernel_that_is_slightly_wrong_fails(monkeypatch):
    monkeypatch.setitem(trials._FORMULAS, "l2", lambda x: x.norm() * 1.001)
    with pytest.raises(trials.Failed, match=r"l2 in torch\.float32 is off by 0\.001"):
        trials.Trials(CPU, "torch").values()


def test_the_checks_pass_on_the_simulated_accelerator(device):
    from tests.support.simulated import DEVICE

    checks = trials.Trials(DEVICE, "torch")
    assert (checks.values()[:6], checks.guard(), checks.replay()) == (
        "within",
        "skipped the NaN",
        "named the op and the row",
    )


def test_a_child_that_dies_keeps_its_earlier_results_and_fails_the_command(monkeypatch, capsys):
    def dying(command, **options):
        line = json.dumps({"trial": trials.VALUES, "result": "within 0"})
        source = f"import os, sys; open(sys.argv[1], 'w').write({line!r}); sys.exit('illegal memory access')"
        return run([sys.executable, "-c", source, command[-1]], **options)

    run = subprocess.run
    monkeypatch.setattr(table.subprocess, "run", dying)
    with pytest.raises(SystemExit) as ending:
        main(["selftest", "--device", "cpu"])
    text = capsys.readouterr().out
    assert (ending.value.code, text.count("FAILED"), text.count("not run"), text.count("ok,")) == (3, 1, 6, 1)
    assert "a guard: the process ended with status 1. illegal memory access" in text


@pytest.mark.parametrize("words", [["--device", "toaster"], ["--device", "xpu"], ["--secs", "-1"], ["--secs", "nan"]])
def test_bad_arguments_are_refused_at_once(words):
    with pytest.raises(SystemExit, match=r"monitorkit: (torch has no device|--secs takes)"):
        main(["selftest", *words])


def results(share, failing=None):
    lines = {name: {"result": "ok"} for name in (trials.VALUES, trials.GUARD, trials.REPLAY)}
    lines |= {name: {"result": {"share": share}} for name in trials.PRESETS}
    return lines | ({failing: {"failure": "wrong"}} if failing else {})


@pytest.mark.parametrize(
    ("triton", "chosen"), [(results(0.01), "triton"), (results(0.03), "torch"), (results(0.01, trials.GUARD), "torch")]
)
def test_triton_is_chosen_only_if_it_passed_and_was_faster(triton, chosen):
    assert table.choice_from({"torch": results(0.02), "triton": triton}) == chosen


def test_auto_follows_the_stored_result_of_the_same_card_and_versions_alone(monkeypatch):
    def tries_triton(card, version="2.13.0"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
        monkeypatch.setattr(torch, "__version__", version)
        asked = []
        monkeypatch.setattr(choice, "why_not_triton", lambda device: asked.append(device) or "there is no GPU")
        choice.choose_backend("auto", GPU, print)
        return bool(asked)

    assert not tries_triton("A")
    stored.store_choice(GPU, "triton")
    assert (tries_triton("A"), tries_triton("B"), tries_triton("A", "2.14.0")) == (True, False, False)
    stored.store_choice(GPU, "torch")  # for the later torch, which leaves the first result alone
    assert tries_triton("A")
    for damaged in ("", "[]", '{"version": 2, "backends": 1}'):
        stored.file().write_text(damaged)
        assert not tries_triton("A")
