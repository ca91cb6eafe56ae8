"""What the first release, 3bdc9d5, wrote still opens, and what it logged and saved is still logged and saved."""

import json
import math
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.release import program, reading
from tests.release.comparing import RTOL, differences, logged_differences
from tests.report.records import report

RUNS = ["shipped", "stateful"]
INCIDENTS = [f"incidents/step-{step:08d}" for step in (program.SPIKE_STEP, program.NAN_STEP)]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return reading.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def answers(released):
    return {run: json.loads((released / f"{run}.json").read_text()) for run in RUNS}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return program.run_shipped(tmp_path_factory.mktemp("shipped"))


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    return program.run_stateful(folder, save_to=folder / "stateful.ckpt")


@pytest.fixture(scope="module")
def resumed(released, tmp_path_factory):
    """Today's launch from the released checkpoint, beside the released launch that saved it."""
    folder = tmp_path_factory.mktemp("resumed")
    origin = first_launch(released / "stateful")
    shutil.copytree(origin, folder / "monitorkit" / origin.name)
    return program.run_stateful(folder, resume_from=released / "stateful.ckpt")


def first_launch(folder):
    return min((folder / "monitorkit").iterdir())


def assert_none(found):
    found = list(found)
    assert not found, "\n".join([f"{len(found)} differences from the release:", *found[:30]])


def tensor_files(launch):
    files = {}
    for path in [*launch.glob("channels/*"), *launch.glob("features/*")]:
        with safe_open(path, "pt") as file:
            files[path.relative_to(launch).as_posix()] = {"metadata": file.metadata(), "tensors": load_file(path)}
    return files


def corrected(firing):
    """For a NaN in all gradients, the release named the model's first parameter."""
    return firing | {"layer": None} if firing["threshold"] is None else firing


def monitor_state(path):
    return torch.load(path, weights_only=True)["callbacks"]["MonitorOrchestrator"]


def read_incident(launch, incident):
    return json.loads((launch / incident / "rank0.json").read_text())


@pytest.mark.parametrize("run", RUNS)
def test_a_released_record_loads_with_the_released_values(released, answers, run):
    loaded = reading.values(released / run)
    assert json.dumps(loaded, sort_keys=True) == json.dumps(answers[run]["values"], sort_keys=True)


@pytest.mark.parametrize("run", RUNS)
def test_a_released_record_exports_as_it_did(released, answers, run):
    assert reading.exported(released / run) == answers[run]["export"]


@pytest.mark.parametrize("run", RUNS)
def test_the_report_of_a_released_run_keeps_its_findings_charts_and_tables(released, answers, run):
    page, rows = report(released / run), set()
    for row in page.rows:
        rows.add(" ".join(" ".join(row).split()))
    for text in answers[run]["report"]:
        match text.split():
            case ["incident", "step", step, *_]:
                assert int(step) in page.marks("incident")
                assert f"Incident at step {step}" in page.text
            case ["rule", "step", step, rule, *_]:
                assert any(x["step"] == int(step) and rule in x["text"] for x in page.data["runs"][0]["marks"])
            case ["non-finite", *_]:
                assert "nonfinite" in page.text
            case [title, *_] if "/" in title:
                assert any("/".join(title.split("/")[:2]) in x.get("keys", ()) for x in page.data["figures"]), text
            case _:
                assert text in rows


@pytest.mark.parametrize("run", RUNS)
def test_the_charts_of_a_released_run_hold_its_values(released, answers, run):
    page, drawn = report(released / run), {}
    for figure in page.figures("curves"):
        for key in figure["keys"]:
            (drawn[f"{key}/{figure['layer'] or 'total'}"],) = page.lines(key, figure["layer"])
    grids = [(key, figure["grid"]) for figure in page.figures("layers") for key in figure["keys"]]
    grids += [pair for figure in page.figures("bands") for pair in zip(figure["keys"], figure["grids"], strict=True)]
    for key, grid in grids:
        drawn |= {f"{key}/{layer}": row for layer, row in page.grid(grid).items()}
    for key, readings in answers[run]["values"].items():
        numbers = {int(step): x[-1] for step, x in readings.items() if isinstance(x[-1], int | float)}
        if len(numbers) > 1 and "/fired/" not in key:
            expected = {step: x if math.isfinite(x) else math.inf for step, x in numbers.items()}
            assert {step: drawn[key][step] for step in numbers} == pytest.approx(expected, rel=1e-4), key


def test_released_incidents_are_explained_as_they_were(released, answers):
    assert reading.explained(released / "shipped") == answers["shipped"]["explain"]
    assert_none(differences(answers["shipped"]["verdicts"], reading.verdicts(released / "shipped")))


@pytest.mark.parametrize("index", range(len(INCIDENTS)))
def test_a_released_incident_is_explained_without_its_launch(released, answers, tmp_path, index):
    folder = shutil.copytree(first_launch(released / "shipped") / INCIDENTS[index], tmp_path / "alone")
    assert_none(differences([answers["shipped"]["verdicts"][index] | {"folder": "."}], reading.verdicts(folder)))


def test_the_released_monitors_log_the_released_values(answers, shipped):
    assert answers["shipped"]["monitors"] == program.SHIPPED
    assert_none(logged_differences(answers["shipped"]["values"], reading.values(shipped)))


def test_pooled_periods_and_histories_log_the_released_values(answers, stateful):
    assert_none(logged_differences(answers["stateful"]["uninterrupted"], reading.values(stateful)))


@pytest.mark.parametrize("run", RUNS)
def test_rules_fire_as_they_did(request, released, run):
    today = reading.firings(request.getfixturevalue(run))
    assert_none(differences([*map(corrected, reading.firings(first_launch(released / run)))], today, rtol=1e-3))


@pytest.mark.parametrize("run", RUNS)
def test_channel_and_feature_files_hold_the_released_tensors(request, released, run):
    then, today = tensor_files(first_launch(released / run)), tensor_files(request.getfixturevalue(run))
    assert then
    assert_none(differences(then, today))
    assert all(set(today[name]["tensors"]) == set(file["tensors"]) for name, file in then.items())


def test_a_checkpoint_holds_all_that_a_released_one_did(released, stateful):
    then = monitor_state(released / "stateful.ckpt") | {"launch": str(stateful)}
    assert_none(differences(then, monitor_state(stateful.parents[1] / "stateful.ckpt")))


def test_a_run_resumed_from_a_released_checkpoint_logs_what_the_uninterrupted_one_did(answers, resumed):
    assert_none(logged_differences(answers["stateful"]["uninterrupted"], reading.values(resumed)))


def test_a_run_resumed_from_a_released_checkpoint_decides_what_the_uninterrupted_one_did(released, resumed):
    uninterrupted = reading.firings(first_launch(released / "stateful"), start=program.SAVED_AT)
    assert_none(differences(uninterrupted, reading.firings(resumed)))


def test_a_run_resumed_from_a_released_checkpoint_does_not_repeat_what_has_not_changed(resumed):
    steps = {key: list(steps) for key, steps in reading.values(resumed).items() if key.startswith("changed_")}
    assert steps == {"changed_table/unused/spare": ["0"], "changed_chart/max/total": ["0"]}


def test_a_run_resumed_from_a_released_checkpoint_writes_the_released_channels(released, resumed):
    assert_none(differences(tensor_files(first_launch(released / "stateful")), tensor_files(resumed)))


def test_incidents_get_the_released_verdicts(answers, shipped):
    fields = ("step", "layer", "phase", "rank", "micro_batch")
    then = [{field: verdict[field] for field in fields} for verdict in answers["shipped"]["verdicts"]]
    assert then[1]["layer"] == "blocks"
    then[1]["layer"] = "root"  # the release blamed a `ModuleList`, which is never called
    assert_none(differences(then, reading.verdicts(shipped)))


@pytest.mark.parametrize("incident", INCIDENTS)
def test_an_incident_has_the_released_fields(released, shipped, incident):
    then, today = read_incident(first_launch(released / "shipped"), incident), read_incident(shipped, incident)
    assert set(then) <= set(today)
    assert set(then["origin"]) <= set(today["origin"])
    fields = ("format", "version", "step", "rank", "world_size", "lr", "loss_scale", "rule")
    then["rule"] = corrected(then["rule"])
    assert_none(differences({field: then[field] for field in fields}, today, rtol=1e-3))


def ring_rows(ring):
    """The stats of each frame's rows, by layer and micro-batch. A batch has several rows, one for each tensor."""
    rows = {}
    for frame in ring:
        for index in sorted(range(len(frame["order"])), key=frame["order"].__getitem__):
            name = frame["monitor"], frame["source"], frame["step"], frame["layer"][index], frame["micro_batch"][index]
            rows.setdefault(name, []).append({stat: column[index] for stat, column in frame["stats"].items()})
    return rows


@pytest.mark.parametrize("incident", INCIDENTS)
def test_the_ring_has_the_released_frames_layers_and_values(released, shipped, incident):
    then = ring_rows(read_incident(first_launch(released / "shipped"), incident)["ring"])
    today = ring_rows(read_incident(shipped, incident)["ring"])
    assert set(today) == set(then)
    for name, rows in then.items():
        # One end of a range may be near zero, and is then only as exact as the other.
        atol = RTOL * max(abs(value or 0.0) for row in rows for value in row.values())
        assert_none(differences(rows, today[name], str(name), atol=atol))


@pytest.mark.parametrize("incident", INCIDENTS)
def test_the_ring_keeps_the_released_order_within_each_pass(released, shipped, incident):
    def sequences(launch):
        # Only the order of the numbers is a promise, and only among the rows that are searched together.
        passes = {}
        for frame in read_incident(launch, incident)["ring"]:
            kind = "forward" if frame["source"] in ("input", "output") else frame["source"]
            rows = zip(frame["micro_batch"], frame["order"], frame["layer"], strict=True)
            passes.setdefault(f"{kind} at {frame['step']}", []).extend((*row, frame["source"]) for row in rows)
        return {name: [(batch, *what) for batch, _, *what in sorted(rows)] for name, rows in passes.items()}

    assert sequences(shipped) == sequences(first_launch(released / "shipped"))


@pytest.mark.parametrize("incident", INCIDENTS)
def test_an_incident_saves_the_released_batches_and_generator_states(released, shipped, incident):
    def saved(launch):
        # A generator's state has padding, so it is compared by what it draws.
        return {
            name: torch.rand(4, generator=torch.Generator().set_state(tensor)) if name.endswith("rng.cpu") else tensor
            for name, tensor in load_file(launch / incident / "rank0.safetensors").items()
        }

    assert_none(differences(saved(first_launch(released / "shipped")), saved(shipped)))
