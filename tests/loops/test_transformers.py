"""Hugging Face's Trainer, with a model of its own."""

import peft
import pytest
import torch
import transformers
import wandb

from monitorkit import TransformersCallback
from tests.loops.drivers import trainer_for
from tests.support.training import series
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.randint(16, (24, 6), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def callback(*overrides, presets=("health",), **options):
    return TransformersCallback.from_preset(presets, ["monitorkit.every=1", *overrides], on_error="raise", **options)


def test_with_accumulation_bf16_checkpointing_and_lora_it_logs_the_trainers_own_norm_and_loss(tmp_path):
    def train(monitors, **more):
        model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
        arguments |= {"bf16": True, "gradient_checkpointing": True, "max_grad_norm": 1e-3, "learning_rate": 0.01}
        trainer_for(model, SAMPLES, monitors, **arguments | more).train()
        return model.state_dict()

    wandb.init(dir=tmp_path)
    weights = train(callback(presets=["health", "doctor", "autopsy"]), report_to="wandb")
    wandb.finish()
    run = read_run(tmp_path)
    for ours, theirs in (("grad_norm/l2/total", "train/grad_norm"), ("loss/loss/total", "train/loss")):
        expected = [(step, pytest.approx(value, rel=1e-4)) for step, value in run.series(theirs, "train/global_step")]
        assert (len(expected), run.series(ours, "train/global_step")) == (6, expected)
    assert min(value for _, value in run.series("train/grad_norm", "train/global_step")) > 1e-3
    torch.testing.assert_close(weights, train(transformers.TrainerCallback()), rtol=0, atol=0)


def test_state_survives_resume_from_checkpoint():
    def train(checkpoint=None):
        monitors = callback("monitors.grad_norm.stats=[l2_ema]", "~monitors.step_time", "~monitors.epoch_time")
        arguments = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 3}
        trainer_for(gpt2(), SAMPLES, monitors, **arguments).train(checkpoint)
        return series(monitors.run_dir)

    whole = train()
    assert train("trainer/checkpoint-3") == {key: pytest.approx(steps) for key, steps in whole.items()}


@pytest.mark.parametrize(("options", "steps"), [({}, 3), ({"dry_run": True}, 0)])
def test_a_rule_or_a_dry_run_stops_the_trainer(options, steps):
    rule = {"m": {"source": "grad", "stats": "l2", "when": {"above": 0, "after": 2}, "then": "stop"}}
    trainer = trainer_for(gpt2(), SAMPLES, TransformersCallback(rule, **options), per_device_train_batch_size=2)
    trainer.train()
    assert trainer.state.global_step == steps
