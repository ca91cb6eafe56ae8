"""`monitorkit inspect`."""

import json
import math
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from monitorkit.cli import main
from tests.support.training import Task, batches, loader, make_trainer


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a.weight": (80, 80), "b.weight": (80, 80), "c.weight": (80, 80), "c.bias": (80,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def inspected(capsys, *files):
    main(["inspect", *files, "--json"])
    found = json.loads(capsys.readouterr().out)
    return " ".join(found["summary"]), {row["tensor"]: row for row in found["rows"]}


@pytest.mark.parametrize("file", ["w.pt", "w.SafeTensors", "nested.pth", "old.pt"])
def test_stats_nonfinite_values_and_outliers(file, capsys):
    tensors = weights()
    tensors["b.weight"][0, 0], tensors["c.bias"][:2] = 1e4, math.nan
    if file == "w.SafeTensors":
        save_file(tensors, file)
    else:
        saved = {"model": tensors, "optimizer": {"x": torch.ones(1)}} if file == "nested.pth" else tensors
        torch.save(saved, file, _use_new_zipfile_serialization=file != "old.pt")
    summary, rows = inspected(capsys, file)
    assert summary == "4 tensors, 19,280 elements. Not finite: c.bias. Outliers: b.weight."
    assert (list(rows)[:2], rows["c.bias"]["nonfinite"]) == (["c.bias", "b.weight"], 2)
    a = tensors["a.weight"].double()
    expected = [a.mean().item(), a.square().mean().sqrt().item(), a.abs().max().item()]
    assert [rows["a.weight"][stat] for stat in ("mean", "rms", "absmax")] == pytest.approx(expected)


def test_a_lightning_checkpoint_with_a_config_in_it(capsys):
    task, trainer = Task(), make_trainer()
    task.on_save_checkpoint = lambda saved: saved.update(cfg=OmegaConf.create({"a": [1]}), args=Namespace(lr=1))
    trainer.fit(task, loader(batches(1)))
    trainer.save_checkpoint("last.ckpt")
    summary, rows = inspected(capsys, "last.ckpt")
    assert list(rows) == list(task.state_dict())
    assert summary.endswith("All values are finite. No matrix is an outlier.")


def test_a_second_model_in_the_file_is_read_too_and_wrappers_leave_no_name(capsys):
    compiled = {f"_orig_mod.{name}": tensor for name, tensor in weights().items()}
    torch.save({"model": compiled, "model_ema": {"a.weight": torch.tensor([math.nan])}}, "two.pt")
    summary, rows = inspected(capsys, "two.pt")
    assert ("Not finite: model_ema.a.weight." in summary, list(rows)[1:]) == (True, list(weights()))


def test_no_code_in_a_checkpoint_runs(capsys):
    class Acts:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"state_dict": weights(), "extra": Acts()}, "odd.pt")
    assert len(inspected(capsys, "odd.pt")[1]) == 4
    assert not Path("ran").exists()


def test_two_files_show_what_changed_most(capsys):
    before, after = weights(), weights()
    after["b.weight"] *= 1.5
    after["a.weight"][0] += 1
    after["new.weight"] = after.pop("c.bias")
    torch.save(before, "before.pt")
    save_file(after, "after.safetensors")
    summary, rows = inspected(capsys, "before.pt", "after.safetensors")
    assert summary.startswith("2 of 3 tensors changed, most of all b.weight. Only in before.pt: c.bias.")
    expected = [0.5, math.sqrt(80) / before["a.weight"].norm().item(), 0]
    assert [row["relative_change"] for row in rows.values()] == pytest.approx(expected, rel=1e-5)
    main(["inspect", "before.pt", "after.safetensors", "--top", "1"])
    assert capsys.readouterr().out.splitlines()[-1] == "and 2 more tensors; --top shows more"


@pytest.mark.parametrize("file", ["absent.pt", "text.pt", "text.safetensors", "empty.ckpt", "cut.pt", "none.pt"])
def test_a_file_that_is_no_checkpoint_gets_one_line(file):
    for name in ("text.pt", "text.safetensors"):
        Path(name).write_text("version 1\noid sha256:0\n")
    Path("empty.ckpt").touch()
    torch.save({"epoch": 1}, "none.pt")
    torch.save(weights(), "whole.pt")
    Path("cut.pt").write_bytes(Path("whole.pt").read_bytes()[:5000])
    with pytest.raises(SystemExit, match=f"^monitorkit: {file} [^\n]*$"):
        main(["inspect", file])
