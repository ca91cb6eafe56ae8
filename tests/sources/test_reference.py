"""The change since training began."""

import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from monitorkit import MonitorOrchestrator
from tests.support.simulated import on_device
from tests.support.training import Spy, Task, batches, fit, warnings_in, weights

DRIFT = "weight_drift/l2_over_initial.l2"


def finetune(*overrides):
    return MonitorOrchestrator.from_preset("finetune", ["monitorkit.every=5", *overrides], on_error="raise")


def drift(before, after, part=""):
    old, new = (
        torch.cat([x.flatten().double().cpu() for name, x in w.items() if part in name]) for w in (before, after)
    )
    return pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-4)


@pytest.mark.parametrize("place", ["device", "host"])
def test_the_drift_of_each_block_wherever_the_reference_lives(place, device):
    task, orchestrator = Task(), finetune(f"monitors.weight_drift.offload={place == 'host'}")
    assert f"a reference copy of 900 B on the {place}" in orchestrator.describe(task)
    before = weights(task)
    record = fit(orchestrator, task, batches(10), **on_device())
    assert record[f"{DRIFT}/total"][9] == drift(before, weights(task))
    assert record[f"{DRIFT}/net.h.1"][9] == drift(before, weights(task), "h.1.")


@pytest.mark.parametrize("fits", [True, False])
def test_after_a_resume_the_reference_is_the_original_or_a_warning_says_that_it_is_not(fits, monkeypatch, caplog):
    monkeypatch.setattr("monitorkit.sources.reference.MOST_BYTES_SAVED", 1000 if fits else 100)
    task, saver = Task(), ModelCheckpoint("saved")
    original = weights(task)
    fit(finetune(), task, batches(5), callbacks=[saver], enable_checkpointing=True)
    at_resume, resumed = weights(task), Task()
    record = fit(finetune(), resumed, batches(5), max_epochs=2, ckpt_path=saver.best_model_path)
    assert record[f"{DRIFT}/total"][9] == drift(original if fits else at_resume, weights(resumed))
    assert any("measured from this resume" in text for text in warnings_in(caplog)) != fits


def test_a_layer_that_joins_the_optimizer_later_is_measured_from_its_own_start():
    def unfreeze(task):
        if task.global_step == 3:
            task.trainer.optimizers[0].add_param_group({"params": task.net.stem.requires_grad_().parameters()})

    task = Task(optimizer=lambda parameters: torch.optim.SGD([x for x in parameters if x.requires_grad], lr=0.01))
    task.net.stem.requires_grad_(False)
    before = weights(task)
    record = fit(finetune(), task, batches(10), callbacks=[Spy("on_train_batch_end", unfreeze)])
    assert record[f"{DRIFT}/total"][9] == drift(before, weights(task))


@pytest.mark.filterwarnings("ignore")
def test_lora_from_peft():
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    task = Task(lambda: peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(r=2)))
    task.loss = lambda batch: task.net(input_ids=batch, labels=batch).loss
    before = weights(task)
    record = fit(finetune(), task, [torch.randint(16, (2, 6)) for _ in range(5)])
    block = "net.base_model.model.transformer.h.1"
    assert record[f"{DRIFT}/{block}"][4] == drift(before, weights(task), "h.1.attn.c_attn.lora")
    assert record[f"param_audit/finding/{block}.mlp.c_fc.weight"] == {4: "frozen"}
