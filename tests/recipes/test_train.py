"""`recipes/train.py`, launched as a user launches it."""

import csv
import math
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import wandb
from omegaconf import OmegaConf

import monitorkit
from recipes.data import ByteText
from recipes.gpt import GPT
from recipes.train import wandb_mode
from tests.support.processes import FSDP2_RUNS_ON_CPU, REPO, loopback, run_recipe
from tests.support.wandb_file import read_run, read_runs

TRAIN = REPO / "recipes" / "train.py"
CONF = REPO / "recipes" / "conf"
TINY = ["model.width=16", "model.depth=2", "data.context=8", "trainer.accelerator=cpu"]


def choices(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def arguments(node):
    return {name: value for name, value in node.items() if name != "_target_"}


def float64_norms(job_dir):
    """Repeat a job's training in a plain loop. Returns `{key: [value at each step]}`."""
    cfg = OmegaConf.load(job_dir / ".hydra" / "config.yaml")
    torch.manual_seed(cfg.seed)
    model = GPT(**arguments(cfg.model))
    model.trainer = SimpleNamespace(estimated_stepping_batches=cfg.trainer.max_steps)
    optimizers = model.configure_optimizers()
    optimizer, scheduler = optimizers["optimizer"], optimizers["lr_scheduler"]["scheduler"]
    groups = {
        "total": model,
        "transformer.wte": model.transformer.wte,
        "transformer.wpe": model.transformer.wpe,
        **{f"transformer.h.{i}": block for i, block in enumerate(model.transformer.h)},
        "transformer.ln_f": model.transformer.ln_f,
        "lm_head": model.lm_head,
    }

    def norm(tensors):
        return math.sqrt(sum(tensor.detach().double().square().sum() for tensor in tensors))

    norms = defaultdict(list)
    batches = iter(ByteText(**arguments(cfg.data)).train_dataloader())
    for _ in range(cfg.trainer.max_steps):
        optimizer.zero_grad()
        model.loss(next(batches)).backward()
        for group, module in groups.items():
            norms[f"grad_norm/l2/{group}"].append(norm(p.grad for p in module.parameters()))
            norms[f"param_norm/l2/{group}"].append(norm(module.parameters()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return norms


def test_wandb_gets_true_values_at_the_right_steps(tmp_path):
    output = run_recipe(
        TRAIN,
        "monitors=[grad_norm,param_norm]",
        "monitors.grad_norm.every=5",
        "trainer.max_steps=20",
        env={"CUDA_VISIBLE_DEVICES": ""},  # the reference runs on the CPU
    )
    (job_dir,) = tmp_path.glob("outputs/*/*")
    run = read_run(job_dir)
    expected = float64_norms(job_dir)
    due = {"grad_norm": [0, 4, 9, 14, 19], "param_norm": [0, 9, 19]}

    assert {key for row in run.history for key in row if "/l2/" in key} == set(expected)
    recorded = defaultdict(list)
    for row in monitorkit.load(job_dir / "monitorkit"):
        recorded["{monitor}/{stat}/{group}".format(**row)].append((row["step"], row["value"]))
    for key, values in expected.items():
        points = [(step, pytest.approx(values[step], rel=1e-4)) for step in due[key.split("/")[0]]]
        assert run.series(key) == points, key
        assert recorded[key] == points, key

    losses = dict(run.series("train/loss"))
    assert list(losses) == [9, 19]
    assert losses[19] < losses[9] < math.log(256)

    shown = re.search(r"^grad_norm/l2 +19 +(\S+)", output.partition("Last readings")[2], re.MULTILINE)
    assert shown, output
    assert float(shown[1]) == pytest.approx(expected["grad_norm/l2/total"][19], rel=1e-3)
    assert str(run.path.parent) in output


@pytest.mark.parametrize("trainer", ["ddp", "fsdp"])
def test_two_processes_log_the_values_of_one_into_one_wandb_run(tmp_path, trainer):
    if trainer == "fsdp" and not FSDP2_RUNS_ON_CPU:
        pytest.skip("this torch runs FSDP2 on GPUs only")
    steps = ["trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.limit_val_batches=1", "monitorkit.every=1"]
    run_recipe(TRAIN, f"trainer={trainer}", *TINY, *steps, env=loopback())

    (job_dir,) = tmp_path.glob("outputs/*/*")
    (launch,) = (job_dir / "monitorkit").iterdir()
    assert sorted(path.name for path in launch.glob("*.log")) == ["rank0.log", "rank1.log"]
    run = read_run(job_dir)
    for key, values in float64_norms(job_dir).items():
        assert run.series(key) == [(step, pytest.approx(value, rel=1e-4)) for step, value in enumerate(values)], key


def test_each_job_of_a_multirun_has_its_own_wandb_run_and_text(tmp_path):
    (tmp_path / "constant.txt").write_bytes(b"a" * 1000)
    (tmp_path / "noise.bin").write_bytes(bytes(torch.randint(256, (20_000,), generator=torch.Generator()).tolist()))
    sweep = ["--multirun", "hydra.sweep.dir=sweep", "data.path=constant.txt,noise.bin"]
    run_recipe(TRAIN, *sweep, *TINY, "model.lr=0.05", "trainer.max_steps=20", "trainer.val_check_interval=20")

    constant, noise = read_runs(tmp_path / "sweep")
    assert constant.id != noise.id
    assert [run.config["data"]["path"] for run in (constant, noise)] == ["constant.txt", "noise.bin"]
    for run in (constant, noise):
        assert [step for step, _ in run.series("grad_norm/l2/total")] == [0, 9, 19]
    # One text is fully predictable and the other not at all.
    assert constant.summary["val/loss"] < 1
    assert noise.summary["val/loss"] > 0.98 * math.log(256)


def test_a_job_that_a_monitor_ends_does_not_end_the_sweep(tmp_path):
    rule = [
        "+monitors=[stop_on_nan_loss]",
        "monitors.stop_on_nan_loss.then=raise",
        "data=corrupt",
        "data.clean_steps=0",
    ]
    sweep = ["--multirun", "hydra.sweep.dir=sweep", "data.corrupt=1,0"]
    run_recipe(TRAIN, *sweep, *rule, *TINY, "trainer.max_steps=10", exit_code=1)

    ended, finished = (run.series("grad_norm/l2/total") for run in read_runs(tmp_path / "sweep"))
    assert [[step for step, _ in run] for run in (ended, finished)] == [[0], [0, 9]]


def test_every_experiment_runs_with_every_other_logger(tmp_path):
    # The default choice of each group runs in the tests above, as do the other trainers. An experiment has `corrupt`.
    covered = {"model": ["gpt"], "data": ["corrupt", "text"], "trainer": ["ddp", "default", "fsdp"]}
    assert {group: choices(group) for group in covered} == covered
    loggers = ",".join(name for name in choices("logger") if name != "wandb")
    sweep = [
        "--multirun",
        "hydra.sweep.dir=sweep",
        "hydra.sweep.subdir=${hydra:runtime.choices.logger}/${hydra:runtime.choices.experiment}",
    ]
    run_recipe(TRAIN, *sweep, "experiment=glob(*)", f"logger={loggers}", *TINY, "trainer.max_steps=3")

    assert read_runs(tmp_path) == []
    records = {}
    for experiment in choices("experiment"):
        rows = records[experiment] = monitorkit.load(tmp_path / "sweep/none" / experiment / "monitorkit")
        written = OmegaConf.load(CONF / "experiment" / f"{experiment}.yaml")
        if "override /monitorkit" in written.defaults[0]:  # a whole preset, which has tests of its own
            assert rows
            continue
        monitors = {*written.defaults[0]["override /monitors"], *written.get("monitors", ())}
        assert {row["monitor"] for row in rows} == set(monitors)
        with (tmp_path / "sweep/csv" / experiment / "csv/metrics.csv").open() as file:
            lines = list(csv.DictReader(file))
        logged = {
            (int(line["step"]), key): float(value)
            for line in lines
            for key, value in line.items()
            if value and key.split("/")[0] in monitors
        }
        assert logged == pytest.approx(
            {(row["step"], "{monitor}/{stat}/{group}".format(**row)): row["value"] for row in rows}
        )

    before, after = (
        [row["value"] for row in records["clipping"] if row["monitor"] == name]
        for name in ("grad_norm", "clipped_grad_norm")
    )
    assert len(before) == 3
    assert after == pytest.approx([min(norm, 0.5) for norm in before], rel=1e-4)
    assert {row["group"] for row in records["attention_weights"] if row["monitor"] == "weight_stats"} == {
        f"transformer.h.{i}.attn.{layer}.weight" for i in range(2) for layer in ("qkv", "proj")
    }


def test_a_dry_run_prints_the_plan_and_bad_config_lists_its_faults_without_a_traceback(tmp_path):
    # Jobs run in order, so one launch covers both.
    sweep = ["--multirun", "hydra.sweep.dir=sweep", "monitors.grad_norm.stats=l2,absmen"]
    output = run_recipe(TRAIN, *sweep, *TINY, "logger=none", "callbacks.monitorkit.dry_run=true", exit_code=1)

    plan, _, error = output.partition("#1 :")
    assert "on_before_optimizer_step" in plan
    assert "Last readings" not in output
    assert "monitors.grad_norm.stats" in error
    assert "absmean" in error
    assert "Traceback" not in output


def test_a_missing_file_is_named_without_a_traceback():
    output = run_recipe(TRAIN, "data.path=absent.txt", exit_code=1)
    assert "cannot read absent.txt" in output
    assert "Traceback" not in output


def test_the_shortest_text_fills_both_splits_and_a_shorter_one_is_refused(tmp_path):
    path = tmp_path / "short.txt"
    path.write_bytes(bytes(range(90)))
    data = ByteText(str(path), context=8, batch_size=100, seed=0)
    assert [batch.tolist() for batch in data.val_dataloader()] == [[list(range(81, 90))]]
    assert max(batch.max() for batch in data.train_dataloader()) < 81

    path.write_bytes(bytes(range(89)))
    with pytest.raises(ValueError, match=r"short\.txt is too short: it has 89 bytes.*at least 90"):
        ByteText(str(path), context=8, batch_size=100, seed=0)


@pytest.mark.parametrize(
    ("mode", "api_key", "saved_login", "expected"),
    [
        ("online", None, None, "offline"),
        ("online", None, "other.example", "offline"),
        ("online", None, "wandb.example", "online"),
        ("online", "0" * 40, None, "online"),
        ("offline", "0" * 40, "wandb.example", "offline"),
        ("disabled", None, None, "disabled"),
    ],
)
def test_wandb_goes_online_only_for_a_user_who_is_logged_in(
    tmp_path, monkeypatch, mode, api_key, saved_login, expected
):
    settings = wandb.Settings(mode=mode, api_key=api_key, base_url="https://wandb.example")
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if saved_login:
        (tmp_path / "netrc").write_text(f"machine {saved_login} login user password {'0' * 40}\n")
    assert wandb_mode() == expected
