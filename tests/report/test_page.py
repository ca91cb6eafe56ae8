import sys
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

from monitorkit.cli import main
from tests.report.records import firing, layout, report, values, write
from tests.support.processes import REPO, run_python

LAYERS = ["stem", "blocks.2", "blocks.10", "head"]


def test_the_total_is_a_curve_and_the_layers_a_heatmap_in_model_order():
    write("run", layout("m", ["l2"], ["total", *LAYERS]), values(0, [9, 1, 2, 3, 4]), values(10, [8, 5, 6, None, 7]))
    page = report("run")
    (curve,), (heatmap,) = page.traces("m/l2"), page.traces("m/l2", "heatmap")
    assert (curve["x"], curve["y"]) == ([0, 10], [9, 8])
    assert (heatmap["x"], heatmap["y"], heatmap["z"]) == ([0, 10], LAYERS, [[1, 5], [2, 6], [3, None], [4, 7]])
    assert "No incident, no firing of a rule and no non-finite value." in page.text


def test_a_zero_does_not_make_a_wide_heatmap_linear():
    write("run", layout("m", ["l2"], LAYERS), values(0, [0, 0.1, 1, 10]), values(1, [1, 1, 1, 1e30]))
    (heatmap,) = report("run").traces("m/l2", "heatmap")
    assert heatmap["z"] == [[-1, 0], [-1, 0], [0, 0], [1, 30]]
    assert heatmap["customdata"][0] == [0, 1]


def test_a_layer_that_appears_later_takes_its_place_in_the_order():
    before = layout("m", ["l2"], ["z", "b", "a"]), values(0, [1, 2, 3])
    write("run", *before, layout("m", ["l2"], ["z", "new", "a"], id=1), values(1, [4, 5, 6], id=1))
    (heatmap,) = report("run").traces("m/l2", "heatmap")
    assert (heatmap["y"], heatmap["z"]) == (["z", "new", "b", "a"], [[1, 4], [None, 5], [2, None], [3, 6]])


def test_thinning_keeps_spikes_dips_and_nonfinite_values():
    table = np.random.default_rng(0).uniform(4, 5, (20_000, 5))
    table[7_001], table[7_002, 0], table[12_345], table[15_551, :2] = 50, nan, 1, inf
    write("run", layout("m", ["l2"], ["total", *LAYERS]), *(values(i, row) for i, row in enumerate(table.tolist())))
    page = report("run")
    curve, marks = page.traces("m/l2")
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert len(points) < 2_000
    assert (points[7_001], points[12_345]) == (50, 1)
    assert (marks["x"], marks["text"]) == ([7_002, 15_551], ["nan", "inf"])

    heatmap, red = page.traces("m/l2", "heatmap")
    spike, dip, infinite = np.searchsorted(heatmap["x"], [7_001, 12_345, 15_551], side="right") - 1
    assert [(row[spike], row[dip]) for row in heatmap["z"]] == [(50, 1)] * 4
    assert np.argwhere(np.array(red["z"]) == 1).tolist() == [[0, infinite]]


def test_a_spike_survives_among_thousands_of_layers():
    calm = [1.0] * 5_000
    spiky = [*calm[:3_333], 40.0, *calm[3_334:]]
    write("run", layout("m", ["l2"], [f"t{i}" for i in range(5_000)]), values(0, calm), values(1, spiky))
    (heatmap,) = report("run").traces("m/l2", "heatmap")
    assert len(heatmap["y"]) <= 120
    assert [row for row in heatmap["z"] if row != [1, 1]] == [[1, 40]]


def test_findings_summarise_rules_and_name_the_first_nonfinite_layer():
    lines = values(1, [1, 1, None]), values(5, [nan, 1, inf]), values(6, [nan, nan, nan])
    write("run", layout("m", ["l2"], ["total", "a", "b"]), *lines, firing(3, layer="a"), firing(6, skipped=False))
    page = report("run")
    assert "step 3 guard fired 2 times up to step 6 and skipped 1 step." in page.text
    assert "was 9.5, against a threshold of 2, most of all in a." in page.text
    assert "step 5 m/l2 was first inf in b and non-finite in 1 more. Not finite: 5 of its 8 values." in page.text
    assert [marks["x"] for marks in page.data["events"][0]] == [[3, 6]]


def test_an_incident_comes_first_and_is_marked_on_the_time_axis(monkeypatch):
    monkeypatch.setattr("monitorkit.report.run.verdicts_along", lambda _: [{"step": 7, "text": "It began in <head>."}])
    write("run", firing(3))
    page = report("run")
    assert page.text.index("It began in <head>.") < page.text.index("guard fired once")
    assert [marks["x"] for marks in page.data["events"][0]] == [[3], [7]]


def test_an_unreadable_incident_costs_a_warning(capsys):
    write("run", firing(3))
    Path("run/incidents/step-3").mkdir(parents=True)
    Path("run/incidents/step-3/rank0.json").write_text("{")
    assert "guard fired once" in report("run").text
    assert "is not a monitorkit incident. It is left out." in capsys.readouterr().err


def test_bands_pair_percentiles_by_number():
    columns = [[100], [5], [50], [25], [75]]
    write("run", layout("q", ["p100", "p5", "p50", "p25", "p75"], ["a"]), values(0, *columns), values(1, *columns))
    traces = report("run").traces("q/p5 to p100/a")
    expected = [(5, "none"), (100, "tonexty"), (25, "none"), (75, "tonexty"), (50, None)]
    assert [(trace["y"][0], trace.get("fill")) for trace in traces] == expected


def test_text_booleans_and_histograms():
    histogram = {"low": 0, "high": 4, "counts": [3, 1]}
    line = values(0, ["bfloat16", None], [True, False], [histogram, None], [None, None])
    write("run", layout("m", ["dtype", "frozen", "histogram", "empty"], ["a", "b"]), line)
    page = report("run")
    assert "group dtype frozen a bfloat16 True b False" in page.text
    (trace,) = page.traces("m/histogram at step 0")
    assert (trace["x"], trace["y"]) == ([1, 3], [3, 1])


def test_runs_share_their_curves_and_have_a_heatmap_each():
    for name, total in (("one", 1), ("two", 2)):
        write(name, layout("m", ["l2"], ["total", *LAYERS]), *(values(step, [total] * 5) for step in range(2)))
    page = report("one", "two")
    assert [(trace["name"], trace["y"]) for trace in page.traces("m/l2")] == [("one", [1, 1]), ("two", [2, 2])]
    assert page.captions == ["m/l2", "m/l2 ● one", "m/l2 ● two"]


def test_a_resumed_launch_replaces_what_it_went_back_on():
    loss = layout("m", ["loss"], ["total"])
    write("runs/1", loss, *(values(step, [1]) for step in range(5)), firing(0), firing(4))
    write("runs/2", {"type": "resume", "from": "moved/1", "step": 3}, loss, values(2, [2]), values(3, [2]))
    page = report("runs")
    (curve,) = page.traces("m/loss")
    assert (curve["x"], curve["y"]) == ([0, 1, 2, 3], [1, 1, 2, 2])
    assert "resumed at 3" in page.text
    assert "guard fired once" in page.text


def test_a_damaged_record_gives_its_readable_part():
    damage = [3], values(1, [1, 2]), values(1, [1], id=9), {"type": "values"}, {"type": "new"}
    record = write("run", layout("m", ["loss"], ["total"]), values(0, [5]), *damage, values(2, [6]), values(3, [7]))
    record.write_text(record.read_text()[:-5])
    (curve,) = report("run").traces("m/loss")
    assert (curve["x"], curve["y"]) == ([0, 2], [5, 6])


@pytest.mark.parametrize("command", ["report", "export"])
@pytest.mark.parametrize(
    ("dir", "message"),
    [("absent", "There is no monitorkit record"), ("newer", "version 99.*Upgrade"), ("other", "not a monitorkit")],
)
def test_an_unreadable_record_gets_a_message_and_no_file(command, dir, message):
    write("newer", version=99)
    write("other").write_text("{}\n")
    with pytest.raises(SystemExit, match=message):
        main([command, dir, "-o", "out"])
    assert not Path("out").exists()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    write("run", firing(0))
    report("run")
    assert ("100%" in capsys.readouterr().err) == is_terminal


def test_a_torn_header_gets_a_message():
    write("run").write_text('{"format": "monit')
    with pytest.raises(SystemExit, match="Nothing has been recorded yet in run"):
        main(["report", "run"])


def test_the_extra_is_named_when_plotly_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(SystemExit, match=r"monitorkit\[report\]"):
        main(["report", "run"])


def test_a_report_imports_no_torch(tmp_path):
    write("run", firing(0))
    code = "import sys; from monitorkit.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    output = run_python("-c", code, "report", tmp_path / "run", "-o", tmp_path / "r.html", cwd=REPO)
    assert output.split() == ["Report:", str(tmp_path / "r.html"), "False"]
