"""The shipped monitors on CUDA, in the precisions and with the kernels that only a real GPU has."""

import json
import math
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import autopsy, buggy, doctor, sound
from benchmarks.planted import PLANTED, ROW
from monitorkit import MonitorOrchestrator
from tests.device.test_values import PRESETS
from tests.device.test_waiting import OBSERVERS, all_of
from tests.gpu.test_training import Strictly
from tests.release import program, reading
from tests.release.comparing import logged_differences
from tests.sources.test_compiled import MONITORS as ACTIVATIONS
from tests.support import reference
from tests.support.faults import assert_identical, everything, fired_at
from tests.support.mixture import Mixture
from tests.support.training import Net, Spy, Task, batches, fit, gradients, loader, make_trainer, warnings_in, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_CUDA = {"accelerator": "cuda", "devices": 1}
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed", "bf16-true"]


def released_values(folder, run):
    return json.loads((reading.unpack(folder / "released") / f"{run}.json").read_text())["values"]


def test_every_released_monitor_gives_the_values_that_a_cpu_gave(backend_name, tmp_path):
    launch = program.run_shipped(tmp_path, backend=backend_name, **ON_CUDA)
    assert list(logged_differences(released_values(tmp_path, "shipped"), reading.values(launch))) == []


def test_a_run_that_is_saved_and_resumed_under_a_scaler(backend_name, tmp_path):
    run = partial(program.run_stateful, tmp_path, backend=backend_name, **ON_CUDA)
    run(save_to=tmp_path / "saved.ckpt")
    resumed = run(resume_from=tmp_path / "saved.ckpt")
    assert list(logged_differences(released_values(tmp_path, "stateful"), reading.values(resumed))) == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_changes_nothing_and_raises_no_alarm(backend_name, preset, precision):
    def outcome(*callbacks):
        torch.manual_seed(0)
        trainer = make_trainer(*callbacks, limit_train_batches=8, precision=precision, **ON_CUDA)
        if preset == "moe":
            trainer.fit(task := Task(Mixture), loader(batches(8)))
        else:
            trainer.fit(task := program.Transformer(), program.Batches({}), program.held_out())
        return everything(task), torch.cuda.get_rng_state()

    watcher = MonitorOrchestrator.from_preset(preset, "monitorkit.every=2", backend=backend_name, on_error="raise")
    assert_identical(outcome(watcher), outcome())
    assert reading.values(watcher.run_dir)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_no_shipped_observer_waits(backend_name, no_sync, precision):
    orchestrator = all_of(*OBSERVERS, backend=backend_name)
    trainer = make_trainer(orchestrator, Strictly(no_sync), limit_train_batches=5, precision=precision, **ON_CUDA)
    trainer.fit(program.Transformer(), program.Batches({}))
    assert set(reading.values(orchestrator.run_dir)["grad_norm/l2/total"]) == set("01234")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_guard_skips_the_bad_step_and_norms_are_true(backend_name, precision, fused):
    data = batches(8)
    data[5][0, 0] = math.nan
    task = Task(optimizer=partial(torch.optim.AdamW, lr=0.01, fused=fused))

    def unscaled_gradients(module):
        scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        return [x.cpu().double() / (scaler.get_scale() if scaler else 1) for x in gradients(module).values()]

    seen, states = Spy("on_after_backward", unscaled_gradients), Spy("on_train_batch_end", weights)
    guarded = MonitorOrchestrator.from_preset(
        ["health", "guarded"], "monitorkit.every=1", backend=backend_name, on_error="raise"
    )
    record = fit(guarded, task, data, callbacks=[seen, states], precision=precision, **ON_CUDA)
    assert_identical(states.seen[5], states.seen[4])
    assert not torch.equal(states.seen[7]["net.head.bias"], states.seen[5]["net.head.bias"])
    assert 5 in fired_at(guarded)
    assert record["grad_norm/l2/total"][7] == reference.expect("l2", *seen.seen[7])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_attention_in_the_fused_kernels(dtype):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, x):
            q, k, v = (x * self.gain).to(dtype)
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    (x,) = batches(1, (3, 2, 4, 256, 64))
    monitor = {"source": "attention", "stats": ["max_logit", "entropy"], "layers": "net"}
    record = fit({"m": monitor}, Task(Attention), [x], **ON_CUDA)
    q, k, _ = x.to(dtype).double()
    logits = (q @ k.mT / 8).masked_fill(torch.ones(256, 256, dtype=torch.bool).triu(1), -math.inf)
    assert record["m/max_logit/total"][0] == pytest.approx(logits.max().item(), rel=1e-4)
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1).mean().item()
    assert record["m/entropy/total"][0] == pytest.approx(entropy, rel=1e-4)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_activations_and_losses_under_inductor(backend_name, mode, caplog):
    def values(is_compiled):
        task = Task(Net, partial(torch.optim.SGD, lr=0.01))
        if is_compiled:
            torch.compiler.reset()
            task.loss = torch.compile(task.loss, mode=mode)
        monitors = ACTIVATIONS | {"run": {"source": "run", "stats": "loss", "every": 1}}
        return fit(MonitorOrchestrator(monitors, backend=backend_name, on_error="raise"), task, batches(12), **ON_CUDA)

    assert values(True) == {key: pytest.approx(by_step, rel=1e-4) for key, by_step in values(False).items()}
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", PLANTED)
def test_the_autopsy_names_the_line_and_no_wrong_sample(name):
    loss, has_row = PLANTED[name]
    verdict = autopsy.autopsy_of(loss, "cuda")
    assert verdict["line"] == autopsy.faulty_line(loss)
    assert verdict.get("samples") in ((None, [ROW]) if has_row else (None,))


@pytest.mark.parametrize("case", buggy.CASES + sound.CASES, ids=lambda case: case.name)
def test_the_doctor_finds_each_bug_and_clears_each_sound_run(case):
    alarms = doctor.alarms_in(doctor.findings_of(case, "cuda"))
    assert case.kind in alarms if case.kind else not alarms
