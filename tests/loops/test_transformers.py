"""Hugging Face's Trainer, with a model of its own."""

import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import wandb
from huggingface_hub import HfApi

from monitorkit import MonitorError, Source, TransformersCallback
from monitorkit.cli import main
from monitorkit.report.explain import verdicts
from monitorkit.report.findings import assess
from tests.loops.drivers import trainer_for
from tests.support.training import series, warnings_in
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


def command(capsys, *words):
    capsys.readouterr()
    main([*words, "--json"])
    return json.loads(capsys.readouterr().out)


class Failing(list):
    def __getitem__(self, index):
        if index == 13:
            raise OSError("a corrupt file")
        return super().__getitem__(index)


def failing_at(hook, fail=lambda: 1 / 0):
    return type("Fails", (transformers.TrainerCallback,), {hook: lambda *args, **kwargs: fail()})()


@pytest.mark.parametrize(
    ("samples", "other", "error"),
    [
        (Failing(SAMPLES), transformers.TrainerCallback(), OSError),
        (SAMPLES, failing_at("on_step_end"), ZeroDivisionError),
        (SAMPLES, failing_at("on_train_begin"), ZeroDivisionError),
        (SAMPLES, failing_at("on_save"), ZeroDivisionError),
        (SAMPLES, failing_at("on_epoch_begin"), ZeroDivisionError),
        (SAMPLES, failing_at("on_log", lambda: signal.default_int_handler(signal.SIGINT, None)), KeyboardInterrupt),
    ],
)
def test_an_exception_anywhere_in_train_ends_the_record_and_leaves_nothing_behind(capsys, samples, other, error):
    monitors = callback(presets=["health", "flight_recorder"])
    trainer = trainer_for(
        gpt2(), samples, monitors, per_device_train_batch_size=4, save_strategy="epoch", logging_steps=2
    )
    trainer.add_callback(other)
    with pytest.raises(error):
        trainer.train()
    assert command(capsys, "status", "trainer")["state"] == "interrupted"
    assert (monitors.run_dir / "incidents").is_dir() == (error is not KeyboardInterrupt)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in trainer.model.modules())
    assert not {"training_step", "_run_epoch", "call_event"} & {*vars(trainer), *vars(trainer.callback_handler)}


def test_an_exception_that_the_users_code_catches_ends_nothing(capsys):
    def evaluate():
        with pytest.raises(ValueError, match="eval_dataset"):
            trainer._evaluate(None, None)

    trainer = trainer_for(gpt2(), SAMPLES, callback(), per_device_train_batch_size=8)
    trainer.add_callback(failing_at("on_step_end", evaluate))
    trainer.train()
    assert command(capsys, "status", "trainer")["state"] == "finished"
    assert list(series("trainer")["grad_norm/l2/total"]) == [0, 1, 2]


@pytest.mark.parametrize("folder", [None, "trainer/logs"])
def test_push_to_hub_publishes_no_launch_and_readers_find_it_where_they_did(monkeypatch, folder):
    def upload(self, *, folder_path, ignore_patterns, **_):
        additions = self._prepare_upload_folder_additions(folder_path, "", ignore_patterns=ignore_patterns)
        sent.extend(addition.path_in_repo for addition in additions)

    sent, monitors = [], callback(dir=folder)
    trainer = trainer_for(gpt2(), SAMPLES, monitors)
    trainer.train()
    trainer.hub_model_id, trainer.create_model_card = "nobody/nothing", lambda **_: None
    monkeypatch.setattr(HfApi, "upload_folder", upload)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # in case the upload takes another way
    trainer.push_to_hub()
    assert "model.safetensors" in sent
    assert not [name for name in sent if "/" in name]
    (record,) = Path(folder or "trainer/monitorkit").glob("*/record.jsonl")
    assert series(record) == series(record.parents[1]) == series("trainer") == series(monitors.run_dir)


def test_where_no_link_can_be_made_the_launch_is_named_and_found(monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    trainer_for(gpt2(), SAMPLES, monitors := callback()).train()
    assert str(monitors.run_dir) in warnings_in(caplog)[0]
    assert list(series("trainer")["grad_norm/l2/total"]) == [0, 1, 2]


class Labels(Source):
    layers, hooks = "whole", ("on_train_batch_end",)

    def on_train_batch_start(self, batch, index):
        self.first = batch["labels"][0, 0]

    def on_train_batch_end(self, outputs, batch, index):
        self.seen = torch.stack([self.first, batch["labels"].sum(), torch.tensor(index), outputs["loss"]])

    def read(self, layer):
        return self.seen


def test_a_source_gets_the_batch_its_index_and_the_loss(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(Labels=Labels))
    monitors = TransformersCallback({"m": {"source": "mine:Labels", "stats": "l1", "every": 1}}, on_error="raise")
    trainer = trainer_for(gpt2(), SAMPLES, monitors, per_device_train_batch_size=8, logging_steps=1)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history[:3]]
    expected = [(rows[0, 0] + rows.sum() + index + losses[index]).item() for index, rows in enumerate(TOKENS.split(8))]
    assert list(series("trainer")["m/l1/total"].values()) == pytest.approx(expected)


def test_the_workspace_is_drawn_against_the_axis_that_the_run_logged(tmp_path, capsys):
    with wandb.init(dir=tmp_path):
        trainer_for(gpt2(), SAMPLES, callback(), report_to="wandb").train()
    axes = set(re.findall(r"\w+/global_step", json.dumps(command(capsys, "workspace", "trainer"))))
    assert axes == {"train/global_step"} <= set(read_run(tmp_path).summary)


def test_a_callback_that_is_given_its_trainer_needs_no_caller():
    def train(checkpoint=None, is_given=True):
        arguments = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 3}
        trainer = trainer_for(gpt2(), SAMPLES, transformers.TrainerCallback(), **arguments)
        monitors = callback(
            "monitors=[grad_norm]", "monitors.grad_norm.stats=[l2_ema]", trainer=trainer if is_given else None
        )
        trainer.add_callback(monitors)
        begin = monitors.on_train_begin
        with ThreadPoolExecutor() as elsewhere:  # whose stack holds no Trainer
            monitors.on_train_begin = lambda *args, **kwargs: elsewhere.submit(begin, *args, **kwargs).result()
            trainer.train(checkpoint)
        return series(monitors.run_dir)

    whole = train()
    assert train("trainer/checkpoint-3") == {key: pytest.approx(steps) for key, steps in whole.items()}
    with pytest.raises(MonitorError, match="Give it one"):
        train(is_given=False)


class Judged(transformers.Trainer):
    """It generates and has that judged before the loss, as GRPO does, and logs and counts within the loss."""

    judgements = 0

    def _prepare_inputs(self, inputs):
        self.model.generate(input_ids=inputs["input_ids"], max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
        Judged.judgements += 1
        return super()._prepare_inputs(inputs)

    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        self.state.num_input_tokens_seen += inputs["input_ids"].numel()
        self.log({"own": loss.item()})
        return loss


def train_with(trainer_class, *callbacks, samples=SAMPLES):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", max_steps=5, per_device_train_batch_size=4, **quiet)
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    (trainer := trainer_class(model, arguments, train_dataset=samples, callbacks=list(callbacks))).train()
    return trainer


def test_a_replay_is_of_the_loss_alone_and_the_trainer_does_not_hear_it(monkeypatch):
    def outcome(*callbacks):
        monkeypatch.setattr(Judged, "judgements", 0)
        state = train_with(Judged, *callbacks).state
        return Judged.judgements, state.num_input_tokens_seen, [x["own"] for x in state.log_history if "own" in x]

    assert outcome(callback(presets="doctor")) == outcome()
    assert "future_leak" in assess("out").checked


def test_generation_is_no_training_wherever_in_the_step_it_is():
    class Within(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            model.generate(input_ids=inputs["input_ids"], max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
            return super().compute_loss(model, inputs, **options)

    for trainer_class in (Judged, Within):
        monitors = callback("+monitors.n={source:output,stats:count,layers:ln_f,every:1}", presets="doctor")
        train_with(trainer_class, monitors)
        assert series(monitors.run_dir)["n/count/total"] == dict.fromkeys(range(5), 4 * 6 * 8)
    assert "it uses `generate`" in assess(monitors.run_dir).unchecked["future_leak"]


def test_a_trainer_that_has_its_loss_in_training_step_is_still_read_and_replayed():
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            loss = model(**inputs).loss * 0 / (self.state.global_step != 3)
            self.accelerator.backward(loss)
            return loss.detach()

    train_with(Own, monitors := callback("+monitors=[grad_norm]", presets="autopsy"))
    assert list(series(monitors.run_dir)["grad_norm/l2/total"]) == list(range(5))
    assert [(x["op"], x["file"]) for x in verdicts(monitors.run_dir)] == [("div", __file__)]


def test_a_batch_with_no_target_is_named_at_the_models_line_with_its_cause():
    ignored = [sample | {"labels": torch.full_like(sample["labels"], -100)} for sample in SAMPLES]
    train_with(transformers.Trainer, monitors := callback(presets="autopsy"), samples=ignored)
    verdict = verdicts(monitors.run_dir)[0]
    assert Path(verdict["file"]).name == "modeling_gpt2.py"
    assert ("Every target was ignored" in verdict["text"], "epsilon" in verdict["text"]) == (True, False)
