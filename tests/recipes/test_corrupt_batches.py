"""The `corrupt_batches` experiment, against plain training loops."""

import csv
import math
import random
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

from recipes.data import ByteText
from recipes.gpt import GPT
from tests.support.processes import REPO, run_recipe

STEPS = 200  # by then the loss has levelled off, so that a few steps more or less hardly show
WORDS = ["a", "long", "run", "meets", "bad", "batches", "and", "guards", "leave", "out", "those", "steps"]


def logged(job_dir, key):
    with (job_dir / "csv/metrics.csv").open() as file:
        return {int(line["step"]): float(line[key]) for line in csv.DictReader(file) if line[key]}


def plain_loop(job_dir, leave_out=()):
    """The validation loss after training on the job's clean text. The schedule goes on through steps left out."""
    cfg = OmegaConf.load(job_dir / ".hydra/config.yaml")
    torch.manual_seed(cfg.seed)
    data = ByteText(cfg.data.path, cfg.data.context, cfg.data.batch_size, cfg.seed)
    model = GPT(**{name: value for name, value in cfg.model.items() if name != "_target_"})
    model.trainer = SimpleNamespace(estimated_stepping_batches=STEPS)
    optimizers = model.configure_optimizers()
    optimizer, scheduler = optimizers["optimizer"], optimizers["lr_scheduler"]["scheduler"]
    for step, tokens in zip(range(STEPS), data.train_dataloader(), strict=False):
        optimizer.zero_grad()
        if step not in leave_out:
            model.loss(tokens).backward()
            optimizer.step()
        scheduler.step()
    batches = zip(range(cfg.trainer.limit_val_batches), data.val_dataloader(), strict=False)
    return model.loss(torch.cat([tokens for _, tokens in batches])).item()


def test_either_kind_of_batch_ruins_the_run_and_the_guards_leave_out_just_those_steps(tmp_path):
    # The default text differs between versions of Python.
    (tmp_path / "text").write_text(" ".join(random.Random(0).choices(WORDS, k=20_000)))
    run_recipe(
        REPO / "recipes" / "train.py",
        *("--multirun", "hydra.sweep.dir=sweep", "experiment=corrupt_batches", "logger=csv"),
        *("monitors.skip_nonfinite.then=skip_step,warn", "monitors.skip_spikes.then=skip_step,warn"),
        *("model.width=16", "model.depth=1", "data.context=8", "data.corrupt=0.1", "data.clean_steps=10"),
        *(f"trainer.max_steps={STEPS}", f"trainer.val_check_interval={STEPS}", "trainer.log_every_n_steps=1"),
        *("model.lr=0.02", "model.warmup_steps=10", "trainer.accelerator=cpu", f"data.path={tmp_path / 'text'}"),
    )
    guarded, only_nans_skipped, _, unguarded = (tmp_path / "sweep" / str(job) for job in range(4))

    losses = logged(guarded, "train/loss")
    nans = {step for step, loss in losses.items() if math.isnan(loss)}
    spikes = {step for step, loss in losses.items() if loss > 1000}
    assert nans
    assert spikes

    def final(job_dir):
        return logged(job_dir, "val/loss")[STEPS - 1]

    clean = plain_loop(guarded)
    assert final(guarded) == pytest.approx(plain_loop(guarded, leave_out=nans | spikes), rel=1e-4)
    assert final(guarded) == pytest.approx(clean, rel=0.05)
    assert final(only_nans_skipped) > 1.1 * clean
    assert math.isnan(final(unguarded))
