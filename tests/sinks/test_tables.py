import json
import math

import pytest
import torch
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from monitorkit import ConfigError, MonitorOrchestrator
from monitorkit.hooks import HOOKS
from tests.support.faults import shipped
from tests.support.training import Net, Task, TwoOptimizers, batches, fit, loader, make_trainer, warnings_in
from tests.support.wandb_file import read_run


def lines_of(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_param_table_leaves_absent_gradients_blank_and_finds_main_grad(capsys, caplog):
    task = Task()
    task.net.head.weight.main_grad = torch.zeros(1, 8, dtype=torch.float64)
    record = fit(shipped("param_table"), task, batches(1))
    lines = lines_of(capsys)
    assert "layer shape dtype grad.shape grad.dtype" in lines
    assert "net.stem.weight [8, 4] float32" in lines
    assert "net.head.weight [1, 8] float32 [1, 8] float64" in lines
    assert [key for key in record if "grad.dtype" in key] == ["param_table/grad.dtype/net.head.weight"]
    assert not warnings_in(caplog)


def test_a_table_works_at_every_hook(tmp_path, capsys):
    class Fails(Task):
        def on_after_backward(self):
            raise KeyError

    monitor = {"source": "param", "stats": ["shape", "l2", "grad.l2"], "layers": "head", "to": "table"}
    orchestrator = MonitorOrchestrator({"t": monitor | {"hook": list(HOOKS)}}, on_error="raise")
    trainer, data = make_trainer(orchestrator, num_sanity_val_steps=1), loader(batches(2))
    trainer.fit(Task(), data, data)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    trainer.test(Task(), data, ckpt_path=tmp_path / "saved.ckpt", verbose=False)
    trainer.predict(Task(), data)
    with pytest.raises(KeyError):
        make_trainer(orchestrator).fit(Fails(), data)
    assert {line.split()[0] for line in lines_of(capsys) if " at step " in line} == {f"t.{hook}" for hook in HOOKS}


def test_a_table_of_activations():
    monitor = {"source": "output", "stats": ["shape", "dtype", "histogram"], "layers": "stem", "to": "table"}
    record = fit({"m": monitor}, data=batches(1), precision="bf16-mixed")
    assert (record["m/shape/net.stem"], record["m/dtype/net.stem"]) == ({0: "[6, 8]"}, {0: "bfloat16"})


def test_ten_thousand_rows_are_cut_on_the_console_and_whole_elsewhere(tmp_path, capsys):
    task, logger = Task(), WandbLogger(save_dir=tmp_path)
    task.many = nn.ParameterList(torch.ones(1) for _ in range(10_000))
    record = fit(shipped("param_table", layers="many"), task, batches(1), logger=logger)
    logger.experiment.finish()
    lines = lines_of(capsys)
    assert len(lines) < 70
    assert "and 9,940 more rows; the local record has them all" in lines
    assert record["param_table/shape/many.9999"] == {0: "[1]"}
    run = read_run(tmp_path)
    ((step, entry),) = run.series("param_table/table")
    table = json.loads(next(tmp_path.glob(f"wandb/offline-*/files/{entry['path']}")).read_text())
    assert (step, len(table["data"]), table["data"][-1]) == (0, 10_000, ["many.9999", "[1]", "float32", None, None])


def test_names_and_user_text_are_never_markup(capsys):
    task = Task()
    task.add_module("[/bold]:smile:", nn.Linear(1, 1))
    rule = {"when": {"stat": "count", "above": 0, "hint": "[/red]"}}
    fit({"m": {"source": "param", "stats": "count", "layers": "bold.*bias", "to": "table", **rule}}, task, batches(1))
    lines = lines_of(capsys)
    assert "[/bold]:smile:.bias 1" in lines
    assert any(line.endswith("in [/bold]:smile:.bias was 1, above the limit of 0. [/red]") for line in lines)


def test_text_needs_a_table():
    with pytest.raises(ConfigError, match="add `to: table`"):
        MonitorOrchestrator({"m": {"source": "param", "stats": "shape"}}).describe(Task())


def test_on_change_applies_to_charts_and_takes_nan_for_unchanged():
    class Counts(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.x.fill_([1, 1, math.nan, math.nan, 1][batch_idx])

    task = Counts()
    task.register_buffer("x", torch.ones(1))
    record = fit({"m": {"source": "buffer", "stats": "max", "every": 1, "on_change": True}}, task, batches(5))
    assert list(record["m/max/total"]) == [0, 2, 4]


def test_unused_params_speaks_once_and_then_on_change(capsys):
    class Sometimes(Task):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.late.sum() if batch_idx >= 3 else 0)

    task = Sometimes()
    task.late, task.frozen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1), requires_grad=False)
    assert fit(shipped("unused_params", every=1), task, batches(6)) == {"unused_params/unused/late": {0: "no gradient"}}
    assert [line for line in lines_of(capsys) if " at step " in line] == [
        "unused_params at step 0 (on_before_optimizer_step)",
        "unused_params at step 3 (on_before_optimizer_step): nothing to list",
    ]


def test_the_other_optimizers_parameters_are_not_unused():
    assert fit(shipped("unused_params"), TwoOptimizers(), batches(1)) == {}


class Audited(Net):
    def __init__(self):
        super().__init__()
        self.stem.bias.requires_grad_(False)
        self.h[1].fc.weight = self.h[0].fc.weight
        self.lora_a, self.lora_b = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.zeros(2, 1))
        self.forgotten, self.spare, self.muted = (nn.Parameter(torch.ones(1)) for _ in range(3))
        self.too_coarse = nn.Parameter(torch.full((1,), 512.0, dtype=torch.bfloat16))

    def forward(self, x):
        return (
            super().forward(x) + x @ self.lora_a @ self.lora_b + self.forgotten + 0 * self.muted + self.too_coarse / 512
        )


@pytest.mark.parametrize("steps", [1, 4, 25])
def test_param_audit_finds_each_fault_and_leaves_lora_alone(steps):
    task = Task(Audited)
    task.make_optimizer = lambda parameters: torch.optim.SGD(
        [p for p in parameters if p is not task.net.forgotten], 0.01
    )
    record = fit(shipped("param_audit"), task, batches(steps))
    expected = {"stem.bias": "frozen", "h.0.fc.weight": "tied", "forgotten": "in no optimizer", "spare": "no gradient"}
    if steps > 1:
        expected |= {"muted": "all-zero gradient, never moved", "too_coarse": "never moved"}
    assert {key: values for key, values in record.items() if "/finding/" in key} == {
        f"param_audit/finding/net.{name}": {min(steps, 20) - 1: finding} for name, finding in expected.items()
    }


def test_a_rare_finding_survives_the_cut(capsys):
    task = Task()
    task.base = nn.ParameterList(nn.Parameter(torch.ones(1), requires_grad=False) for _ in range(200))
    task.last = nn.Linear(1, 1, bias=False)
    fit(shipped("param_audit"), task, batches(2))
    assert any(line.startswith("last.weight") and line.endswith("no gradient") for line in lines_of(capsys))
