"""examples/plugin.py, used from outside the project as a researcher's own file."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import ROOT, list_made_files, run_make, run_script_process

import aow
from aowkit import options, plugins, synthetic, tables
from aowkit.console import InputError


@pytest.fixture(scope="module")
def plugin_run(tmp_path_factory):
    """The plugin's path, make's arguments, and the run's directory."""
    directory = tmp_path_factory.mktemp("plugin")
    plugin = directory / "mine.py"
    shutil.copy(ROOT / "examples/plugin.py", plugin)
    users = synthetic.generate_dataset(user_count=400, item_count=300).iter_histories()
    (directory / "own.txt").write_text("".join(f"{user} {' '.join(items)}\n" for user, items in users))
    arguments = (
        "robustness",
        f"PLUGINS={plugin}",
        f"DATASETS={directory}/own.txt",
        f"OUT={directory}/out",
        "MODEL=cosine-gru",
        "MARKS=neighbors",
        "ATTACKS=quantize",
        "INNOCENTS=oracle",
        "TRAIN_FLAGS=--steps 150 --model-option temperature=0.05",
    )
    list_made_files(run_make(*arguments))
    return plugin, arguments, next(directory.glob("out/runs/*/cosine-gru-*"))


def test_plugin_model_scheme_and_attack_appear_in_table(plugin_run):
    plugin, _, _ = plugin_run
    rows = {row["attack"]: row for row in tables.read_table(plugin.parent / "out/robustness.csv")}
    assert {(row["model"], row["scheme"], row["probes@10"]) for row in rows.values()} == {
        ("cosine-gru", "neighbors", "4")
    }
    assert (rows["none"]["validity_R@1"], rows["none"]["agreement@10"]) == ("100.00", "100.00")
    assert 10 < float(rows["quantize"]["agreement@10"]) < 100
    assert rows["innocent oracle"]["verdict@10"] == "not-detected"


def test_model_option_is_stored_in_checkpoint(plugin_run):
    _, _, run_directory = plugin_run
    assert torch.load(run_directory / "neighbors.pt")["architecture"]["options"] == {"temperature": 0.05}


def test_checkpoint_names_missing_model_without_plugin(plugin_run):
    plugin, _, run_directory = plugin_run
    flags = "--model", run_directory / "oracle.pt", "--data", run_directory / "data.npz"
    result = run_script_process("evaluate", *flags)
    assert result.returncode == 2 and "needs the model 'cosine-gru'; pass --plugin" in result.stderr
    assert run_script_process("evaluate", *flags, "--plugin", plugin).returncode == 0


@pytest.mark.parametrize("change", [{"probe_steps": (2, 3)}, {"options": {"length": 7}}])
def test_key_is_refused_when_its_probes_are_chosen_after_the_draws(plugin_run, change):
    key = aow.Key.load(plugin_run[2] / "neighbors.key")
    assert json.loads((plugin_run[2] / "neighbors.key").read_text())["version"] == 4
    assert [len(probe.history) for probe in key.probes] == [2, 3, 4, 5]
    with pytest.raises(InputError):
        replace(key, **change).check_integrity()


def test_editing_plugin_remakes_only_jobs_that_use_the_edit(plugin_run):
    plugin, arguments, _ = plugin_run

    def make_after_edit(old, new):
        assert old in plugin.read_text()
        plugin.write_text(plugin.read_text().replace(old, new))
        return list_made_files(run_make(*arguments))

    assert make_after_edit("levels: float = 8", "levels: float = 6") == [
        "neighbors+quantize.pt",
        "robustness-neighbors.csv",
    ]
    made_files = make_after_edit("return 0.1 * F.relu", "return 0.2 * F.relu")
    assert "neighbors.pt" in made_files and "oracle.pt" not in made_files


@pytest.mark.parametrize(
    ("given", "message"), [({"heat": 1}, "no option 'heat'"), ({"temperature": "low"}, "must be of type float")]
)
def test_raises_when_option_is_unknown_or_mistyped(given, message):
    with pytest.raises(InputError, match=message):
        options.resolve_options({"temperature": 0.1}, given, "model")


@pytest.mark.parametrize(("name", "message"), [("a+b", "only letters"), ("taken", "already registered")])
def test_raises_when_registered_name_is_unusable(name, message):
    with pytest.raises(ValueError, match=message):
        plugins.add_to_registry({"taken": 1}, name, 2)
