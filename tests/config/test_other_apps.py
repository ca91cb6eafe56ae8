"""Being installed does not change a Hydra app that never names monitorkit or one of its monitors."""

import json
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from tests.support.processes import run_python

# Each command line is run in turn, and what it prints or raises is the result.
APP = """
import contextlib, io, json, sys
from dataclasses import dataclass, field

import hydra
from hydra.core.config_store import ConfigStore

@dataclass
class Schema:
    monitors: list[str] = field(default_factory=lambda: ["val_loss"])

ConfigStore.instance().store("structured", Schema)

@hydra.main(config_path="conf", version_base=None)
def main(cfg):
    print(cfg)

results = []
for line in json.loads(sys.argv[1]):
    sys.argv[1:] = line.split()
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        with contextlib.suppress(SystemExit):
            main()
    results.append(text.getvalue())
print(json.dumps(results))
"""
QUIET = "hydra/hydra_logging=none hydra/job_logging=none"
OFF = {"MONITORKIT_HYDRA": "off"}
PLAIN_KEY = {"config.yaml": "monitors: [val_loss]", "empty.yaml": "a: 1"}
OWN_GROUP = {"config.yaml": "defaults: [monitors: cpu]", "monitors/cpu.yaml": "a: 1", "monitors/loss.yaml": "a: 2"}


def outputs(files, *lines, env=None, before=""):
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", name).write_text(text)
    Path("app.py").write_text(before + APP)
    return json.loads(run_python("app.py", json.dumps([f"{x} {QUIET}" for x in lines]), env=env).splitlines()[-1])


def test_with_a_plain_key_named_monitors():
    overrides = ["monitors=[val_acc]", "monitors=[loss]", "~monitors", "++monitors=loss", "-m monitors=[a],[loss]"]
    lines = [f"-cn {config} {override}" for config in ("config", "structured") for override in overrides]
    lines += ["-cn config --help", "-cn empty ++monitors=[loss]", "-cn empty +monitors.a=1", "-cn empty monitors=[a]"]
    results = outputs(PLAIN_KEY, *lines)
    assert results == outputs(PLAIN_KEY, *lines, env=OFF)
    assert results[:3] == ["{'monitors': ['val_acc']}\n", "{'monitors': ['loss']}\n", "{}\n"]


def test_with_a_group_named_monitors():
    lines = [f"-cn config {line}" for line in ("-m monitors=glob(*)", "monitors=loss", "~monitors", "--help")]
    results = outputs(OWN_GROUP, *lines)
    assert results == outputs(OWN_GROUP, *lines, env=OFF)
    assert "monitors: cpu, loss\n" in results[-1]
    assert results[0] == "{'monitors': {'a': 1}}\n{'monitors': {'a': 2}}\n"


def test_an_app_that_names_a_monitor_gets_the_groups_in_a_sweep_and_in_its_help():
    files = {"none.yaml": "a: 1", "slot.yaml": "defaults: [_self_, monitors: []]"}
    lines = [
        "-cn none -m +monitors=glob(*_quantiles)",
        "-cn none --help +monitorkit=health",
        "-cn slot -m monitors=glob(mem*)",
    ]
    sweep, help, filled = outputs(files, *lines)
    assert sweep.count("'monitors': {'") == 3
    assert "monitorkit: autopsy, base, " in help
    assert "'monitors': {'memory': " in filled


def test_an_appended_key_that_names_no_monitor_is_the_apps_and_that_is_said(tmp_path):
    with initialize_config_dir(str(tmp_path), version_base="1.3"), pytest.warns(UserWarning, match=r"\+\+monitors="):
        assert compose(None, ["+monitors=[val_acc,train/loss]"]) == {"monitors": ["val_acc", "train/loss"]}


def test_the_switch_leaves_hydra_unpatched_and_presets_working():
    code = (
        "import hydra; from hydra._internal import config_loader_impl as loader, defaults_list\n"
        "with hydra.initialize(version_base=None): print(hydra.compose(None, ['+monitors=[loss]']))\n"
        "print(loader.create_defaults_list is defaults_list.create_defaults_list)\n"
        "from monitorkit.config.presets import compose_presets; print(*compose_presets('guarded', ())['monitors'])"
    )
    lines = run_python("-c", code, env=OFF).splitlines()
    assert lines == ["{'monitors': ['loss']}", "True", "skip_nonfinite skip_spikes loss_spikes"]


def test_a_hydra_that_has_renamed_the_wrapped_function_still_runs_and_only_our_users_are_told():
    rename = (
        "import inspect; from hydra._internal import config_loader_impl as loader\n"
        "source = inspect.getsource(loader).replace('create_defaults_list(', 'renamed(')\n"
        "loader.renamed = vars(loader).pop('create_defaults_list'); new = {}\n"
        "exec(source[source.index('class '):], vars(loader), new)\n"
        "loader.ConfigLoaderImpl._load_configuration_impl = new['ConfigLoaderImpl']._load_configuration_impl\n"
    )
    other, ours = outputs(PLAIN_KEY, "-cn empty", "-cn empty +monitors=[loss]", before=rename)
    assert other == "{'a': 1}\n"
    assert "does not know this version of Hydra" in ours
    assert "'monitors': {'loss': " in ours
