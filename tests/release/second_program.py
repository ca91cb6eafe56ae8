"""The programs that pin what the second release added: `attach`, Hugging Face's Trainer, and incidents with weights.

They keep to the rules of `program`, and the fixtures are only valid while their numbers stay as they are.
"""

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch import nn

import monitorkit
from tests.release import program

SAVED_AT, NAN_STEP, STEPS = 6, 9, 12
# The history and the reference weights are right after a resume only if the state was read.
PRESETS = ["health", "guarded", "finetune", "stability"]
OVERRIDES = ["monitorkit.every=2", "monitors.grad_norm.stats=[l2,l2_ema]", "~monitors.epoch_time"]


def attached(folder, save_to=None, resume_from=None):
    """A loop of one's own that meets a NaN, and returns the launch's folder."""
    model = program.Transformer()
    optimizer = model.configure_optimizers()[0][0]
    saved = resume_from and torch.load(resume_from, weights_only=True)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    options = {"dir": folder / "monitorkit", "step": model._loss, "save_weights": True, "on_error": "raise"}
    with monitorkit.attach(model, optimizer, [*PRESETS, "autopsy"], OVERRIDES, **options) as monitor:
        if saved:
            monitor.load_state_dict(saved["monitor"])
        for step in range(SAVED_AT if saved else 0, STEPS):
            if step == SAVED_AT and save_to:
                parts = {"model": model, "optimizer": optimizer, "monitor": monitor}
                torch.save({name: part.state_dict() for name, part in parts.items()}, save_to)
            loss = monitor.step(program._batch(step, gain=-1.0 if step == NAN_STEP else 1.0))
            loss.backward()
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()
    return monitor.run_dir


class ForTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = program.Transformer()

    def forward(self, x, y):
        return {"loss": self.net._loss({"x": x, "y": y, "gain": torch.tensor(1.0)})}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def trained(folder, resume_from=None):
    """Hugging Face's Trainer, which saves `checkpoint-6`. Returns the launch's folder."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    batches = map(program._batch, range(STEPS))
    samples = [{"x": x, "y": y} for batch in batches for x, y in zip(batch["x"], batch["y"], strict=True)]
    args = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=program.SAMPLES,
        num_train_epochs=1,
        save_steps=SAVED_AT,
        lr_scheduler_type="constant",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = ForTrainer()
    optimizer = model.net.configure_optimizers()[0][0]
    callback = monitorkit.TransformersCallback.from_preset(PRESETS, OVERRIDES, on_error="raise")
    trainer = InOrder(model, args, train_dataset=samples, optimizers=(optimizer, None), callbacks=[callback])
    trainer.train(resume_from and str(resume_from))
    return callback.run_dir


def doctored(folder):
    """Lightning under the doctor, which finds the parameter that nothing uses. Returns the launch's folder."""
    orchestrator = monitorkit.MonitorOrchestrator.from_preset(
        "doctor", "~monitors.data_bound", dir=folder / "monitorkit"
    )
    program._trainer(folder, [orchestrator]).fit(program.Transformer(), program.Batches({}), program.held_out())
    return orchestrator.run_dir


def pickle_model(folder, file):
    """Saves a whole model, which doubles its input, while it is monitored."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    with monitorkit.attach(model, torch.optim.SGD(model.parameters()), "health", dir=folder):
        torch.save(model, file)
