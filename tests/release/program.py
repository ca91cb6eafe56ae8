"""The two training programs whose outputs are pinned. The fixtures are only valid while their numbers stay as they are.

They are built so that another CPU's rounding stays rounding: weights and data come from NumPy's frozen generator, all
math is float32, the loss is smooth, no parameter has a gradient of pure noise, and no rule decides by a narrow margin.
"""

import math
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from monitorkit import MonitorOrchestrator

FEATURES, WIDTH, HEADS, CLASSES, SAMPLES, TIME = 4, 8, 2, 5, 3, 6
ACCUMULATE, STEPS_PER_EPOCH, EPOCHS = 2, 8, 3

# Written out, since later releases ship more.
SHIPPED = [
    *("activation_ema", "activation_grads", "activation_quantiles", "activation_stats", "adam_rms", "amp"),
    *("attention_entropy", "attention_input_quantiles", "attention_logits", "capture_features", "channel_norms"),
    *("channel_range", "clip_spikes", "clipped_grad_norm", "dead_units", "epoch_time", "grad_norm", "grad_rms_vs_eps"),
    *("grad_stats", "histograms", "incident_on_grad", "incident_on_loss", "input_channel_range", "log_z"),
    *("logit_quantiles", "loss_spikes", "mean_features", "memory", "param_audit", "param_norm", "param_table"),
    *("precision_headroom", "record_batch", "record_grads", "record_inputs", "record_output_grads", "record_outputs"),
    *("record_run", "record_weights", "residual_growth", "skip_nonfinite", "skip_spikes", "step_time"),
    *("stop_on_nan_loss", "unused_params", "update_ratio", "weight_stats"),
]
SPIKE_STEP, CLIPPED_STEP, NAN_STEP = 13, 17, 21

# The steps done when the checkpoint is saved: half of the second epoch, and half of a run of large losses.
SAVED_AT = 12


def _pooled(source, stats, **fields):
    return {"source": source, "stats": stats, "over": "epoch", **fields}


# One monitor for each thing that a checkpoint can hold.
STATEFUL = {
    "new_level": {
        "source": "grad",
        "stats": ["l2", "l2_ratio"],
        "window": 6,
        "when": {"stat": "l2_ratio", "above": 5, "max_consecutive": 3},
        "then": ["skip_step"],
    },
    "patient": {"source": "run", "stats": ["loss"], "when": {"above": 10, "patience": 3}, "then": ["warn"]},
    "smoothed": {"source": "output", "layers": "@block", "group_by": "module", "stats": ["rms_ema", "rms_zscore"]},
    "scaler": {"source": "run", "stats": ["loss_scale", "skipped_steps"]},
    "changed_table": {"source": "param", "stats": ["unused"], "to": "table", "on_change": True},
    "changed_chart": {"source": "param", "layers": "position", "stats": ["max"], "on_change": True},
    "histogram": {"source": "param", "layers": "head", "stats": ["histogram"], "every": 4},
    "moments": _pooled(
        "output",
        ["mean", "std", "kurtosis", "min", "max", "l1", "l2", "l3", "zero_frac", "nan_count", "underflow_e4m3"],
        layers="@nonlinearity",
        group_by=["total", "block"],
    ),
    "quotient": _pooled("grad", ["absmax", "rms/param.rms", "rms/eps"], group_by="block"),
    "updates": _pooled("update", ["rms"]),
    "sketch": _pooled("output", ["p10", "p50", "p99", "histogram"], layers="@head"),
    "averaged": _pooled("grad", ["l2", "absmax"], reduce="mean", group_by="block"),
    "channels": _pooled("input", ["absmax", "mean", "std"], layers="@head", group_by="module", channel_dim=-1),
    "averaged_channels": _pooled("output", ["sumsq"], layers="@head", group_by="module", channel_dim=-1, reduce="mean"),
    "validated": _pooled("output", ["rms", "max"], layers="@head", stage="validate", over="run"),
    "audit": _pooled("param", ["shape", "dtype", "trainable", "moved", "finding"], to="table", over="run"),
    "facts": _pooled("run", ["loss", "lr"]),
    "metric": _pooled("metric", ["value"], select="plain_loss"),
    "function": _pooled("param", ["tests.release.program:spread", "rms"], layers="head.weight", to="file"),
    "attention": _pooled("attention", ["max_logit", "entropy"], layers="@attention", group_by="module"),
    "heads": _pooled("attention", ["entropy"], layers="@attention", group_by="module", channel_dim=-1),
}


def spread(tensor):
    return {"range": tensor.max() - tensor.min(), "kind": "matrix" if tensor.ndim == 2 else "vector"}


def _uniform(generator, *shape):
    return torch.from_numpy(generator.uniform(-1, 1, shape)).float()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        # The keys' bias would have a gradient of rounding errors alone, which Adam would blow up.
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.act = nn.ReLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        # Squared, so that the gradient does not jump where rounding decides a sign.
        return x + self.down(self.act(self.up(x)).square())


class Transformer(LightningModule):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.empty(TIME, WIDTH), requires_grad=False)
        self.spare = nn.Parameter(torch.empty(3))
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, CLASSES)
        generator = np.random.RandomState(0)
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(_uniform(generator, *parameter.shape) / 4 + name.endswith("norm.weight"))

    def _loss(self, batch):
        x = self.blocks[0](self.embed(batch["x"]) + self.position)
        # A negative gain makes a NaN halfway, which leaves the first block's pooled values worth comparing.
        logits = self.head(self.blocks[1](x * batch["gain"].sqrt()))
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())

    def training_step(self, batch, _):
        loss = self._loss(batch)
        self.log("plain_loss", loss, batch_size=SAMPLES)
        return loss * batch["weight"]

    def validation_step(self, batch, _):
        self._loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([x for x in self.parameters() if x.requires_grad], lr=0.01, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def _batch(index, gain=1.0, weight=1.0):
    x = _uniform(np.random.RandomState(index), SAMPLES, TIME, FEATURES)
    return {"x": x, "y": x.argmax(-1), "gain": torch.tensor(gain), "weight": torch.tensor(weight)}


class Batches:
    """Goes on where a checkpoint left it. `faults` changes the last micro-batch of the steps that it names."""

    def __init__(self, faults):
        self._faults = faults
        self._served = 0

    def __len__(self):
        return STEPS_PER_EPOCH * ACCUMULATE

    def __iter__(self):
        while True:
            step, micro_batch = divmod(self._served, ACCUMULATE)
            self._served += 1
            yield _batch(self._served, **(self._faults.get(step, {}) if micro_batch == ACCUMULATE - 1 else {}))

    def state_dict(self):
        return {"served": self._served}

    def load_state_dict(self, state):
        self._served = state["served"]


class ScaledFloat32(MixedPrecision):
    """A GradScaler without half precision, whose rounding differs too much between machines."""

    def __init__(self, device):
        super().__init__("16-mixed", device, scaler=torch.amp.GradScaler(device, init_scale=256.0))

    def forward_context(self):
        return nullcontext()


class Save(Callback):
    def __init__(self, path):
        self._path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step == SAVED_AT and (index + 1) % ACCUMULATE == 0:
            trainer.save_checkpoint(self._path)


def _trainer(folder, own_callbacks, callbacks=(), **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "default_root_dir": folder,
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": ACCUMULATE,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(callbacks=[*own_callbacks, *callbacks], **defaults | options)


def held_out():
    return torch.utils.data.DataLoader([_batch(1000), _batch(1001)], batch_size=None)


def run_shipped(folder, backend="auto", **trainer_options):
    """Fits and tests under every monitor of the release, and returns the launch's folder.

    Args:
        trainer_options: For the Trainer, such as `accelerator` or `strategy`. `callbacks` follow the orchestrator.
    """
    overrides = [
        f"+monitors=[{','.join(SHIPPED)}]",
        "monitorkit.every=2",
        "monitors.skip_spikes.when.after=12",
        "monitors.clip_spikes.when.after=12",
        "monitors.stop_on_nan_loss.then=[warn]",
    ]
    orchestrator = MonitorOrchestrator.from_preset(
        "base", overrides, dir=folder / "monitorkit", backend=backend, save_batch=True, on_error="raise"
    )
    faults = {SPIKE_STEP: {"weight": 500.0}, CLIPPED_STEP: {"weight": 4.0}, NAN_STEP: {"gain": -1.0}}
    trainer = _trainer(folder, [orchestrator], **{"gradient_clip_val": 0.5} | trainer_options)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Transformer()
        trainer.fit(model, Batches(faults), held_out())
        trainer.test(model, held_out(), verbose=False)
    return orchestrator.run_dir


def run_stateful(folder, save_to=None, resume_from=None, backend="auto", **trainer_options):
    """Fits under `STATEFUL` and a GradScaler, and returns the launch's folder.

    Args:
        save_to: Where to save a checkpoint after `SAVED_AT` steps. The run goes on to its end.
        trainer_options: As for `run_shipped`.
    """
    orchestrator = MonitorOrchestrator(STATEFUL, dir=folder / "monitorkit", every=1, backend=backend, on_error="raise")
    overflows = {step: {"weight": math.inf} for step in (2, 18)}
    large = {step: {"weight": 50.0} for step in range(SAVED_AT - 2, SAVED_AT + 2)}
    strategy = trainer_options.get("strategy")
    device = strategy.root_device.type if strategy else trainer_options.get("accelerator", "cpu")
    callbacks = [orchestrator, Save(save_to)] if save_to else [orchestrator]
    trainer = _trainer(folder, callbacks, **{"plugins": [ScaledFloat32(device)]} | trainer_options)
    trainer.fit(Transformer(), Batches(overflows | large), held_out(), ckpt_path=resume_from)
    return orchestrator.run_dir
