"""python -m tests.ecosystem.zero_ranks

One of two ranks. It trains under each stage of ZeRO, by itself and in the Trainer, each in a folder of its own.
"""

import copy
import os
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from torch import nn

import monitorkit
import tests.ecosystem.environment  # noqa: F401
from tests.ecosystem.rig import OBSERVERS

STEPS, MICRO_BATCHES, ROWS, RATE = 3, 2, 4, 0.1
STATS = ["l2", "count", "absmax"]
MONITORS = {
    source: {"source": source, "stats": STATS, "group_by": ["total", "tensor"], "every": 1}
    for source in ("grad", "param")
}
MONITORS["loss"] = {"source": "run", "stats": "loss", "every": 1}
SETUPS = {
    **{
        f"{loop}-{stage}": (loop, {"zero_optimization": {"stage": stage}})
        for loop in ("own", "trainer")
        for stage in (1, 2, 3)
    },
    "own-2-bf16": ("own", {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}),
    "own-1-bf16": (
        "own",
        {"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    ),
    "own-2-fp16": ("own", {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "loss_scale": 64}}),
    "own-3-fp16": ("own", {"zero_optimization": {"stage": 3}, "fp16": {"enabled": True, "loss_scale": 64}}),
}


class Net(nn.Module):
    """Its odd sizes leave padding in the partitions, and one rank with none of the last bias."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 1)

    def forward(self, x):
        hidden = self.first(x.to(self.first.weight.dtype)).tanh()
        return {"loss": (self.last(hidden).float() - 1).square().mean()}


def samples():
    """By step, micro-batch, rank and row."""
    return torch.randn(STEPS, MICRO_BATCHES, 2, ROWS, 5, generator=torch.Generator().manual_seed(1))


def own(config):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    try:
        monitorkit.attach(engine, optimizer, "guarded", dir="refused").close()
    except monitorkit.ConfigError as refusal:
        Path("refusal").write_text(str(refusal))
    with monitorkit.attach(engine, optimizer, MONITORS, dir="run", on_error="raise") as monitor:
        for x in samples().flatten(0, 1)[:, dist.get_rank()]:
            engine.backward(loss := engine(x)["loss"])
            monitor.observe(loss)
            engine.step()
    engine.destroy()


class InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader([{"x": x} for x in samples().flatten(0, 1)[:, dist.get_rank()]], None)


def trainer(config):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
    sizes = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": MICRO_BATCHES, "max_steps": STEPS}
    arguments = transformers.TrainingArguments(
        "out", deepspeed=config, optim="sgd", learning_rate=RATE, max_grad_norm=0, **quiet, **sizes
    )
    callback = monitorkit.TransformersCallback(MONITORS, dir="run", on_error="raise")
    presets = monitorkit.TransformersCallback.from_preset([*OBSERVERS, "doctor"], dir="presets", on_error="raise")
    (made := InOrder(Net(), arguments, callbacks=[callback, presets])).train()
    assert made.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]


def main():
    dist.init_process_group("gloo")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # a CPU without it computes all the same
    root = Path.cwd()
    for name, (loop, config) in SETUPS.items():
        config = copy.deepcopy(config) | {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        config |= {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": MICRO_BATCHES}
        config["zero_optimization"] |= {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
        (root / name).mkdir(exist_ok=True)
        os.chdir(root / name)
        {"own": own, "trainer": trainer}[loop](config)
        dist.barrier()


if __name__ == "__main__":
    main()
