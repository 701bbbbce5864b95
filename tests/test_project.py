"""The project as a whole: extending it, run_all.sh, the benchmark, the wheel, and its imports."""

import ast
import graphlib
import os
import re
import sys
import zipfile
from unittest import mock

import bench
from conftest import (
    ROOT,
    copy_project,
    create_official_file,
    get_make_environment,
    have_same_weights,
    list_made_files,
    run_make,
    run_process,
    run_script,
)

import evaluate
from aowkit import synthetic, tables
from aowkit.logs import presets
from aowkit.logs.dataset import Dataset


def test_documented_model_scheme_and_attack_work(run, tmp_path):
    project = copy_project(tmp_path / "project")
    recipes = re.findall(
        r"In `([\w./]+)`, before `(.+?)`.*?```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    )
    assert len(recipes) == 4
    for name, anchor, code in recipes:
        text = (project / name).read_text()
        start = text.index(f"\n{anchor}") + 1
        (project / name).write_text(text[:start] + code + "\n" + text[start:])
    (tmp_path / "own.txt").write_text(run_script("data", "show", run / "data.npz"))
    variables = (
        f"DATASETS={tmp_path}/own.txt",
        "MODEL=gru4rec",
        "ATTACKS=jitter",
        "TRAIN_FLAGS=--epochs 6",
        "INNOCENTS=",
    )
    planned = run_make("-n", "robustness", *variables, cwd=project).stdout
    assert all(f"/{mark}+jitter.pt" in planned for mark in ("cold-5", "spread", "middle", "grain"))
    list_made_files(run_make("robustness", *variables, "MARKS=middle grain", cwd=project))
    rows = tables.read_table(project / "out/robustness-mean.csv")
    result = [(row["model"], row["scheme"], row["attack"], row["detected@100"], row["validity_R@10"]) for row in rows]
    marks = ("middle", "100.00"), ("grain", "")
    assert result == [
        ("gru4rec", mark, attack, "1 of 1", valid) for mark, valid in marks for attack in ("none", "jitter")
    ]
    assert "jitter & middle" in (project / "out/robustness.tex").read_text()

    (project / "thief.py").write_text((project / "thief.py").read_text().replace("+= size *", "-= size *"))
    remade = list_made_files(run_make("robustness", *variables, "MARKS=middle grain", cwd=project))
    assert {name for name in remade if name.endswith(".pt")} == {"middle+jitter.pt", "grain+jitter.pt"}


def test_documented_python_pipeline_runs(run, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1]
    with mock.patch.object(synthetic, "generate_dataset", lambda seed: Dataset.load(run / "data.npz")):  # a smaller one
        exec(code, names := {})
    (utility, absent), *marked = [map(float, line.split()) for line in capsys.readouterr().out.splitlines()]
    assert absent == 0 and all(own > 0.6 * utility and validity >= 0.5 for own, validity in marked)
    sequence = list(names["key"].sequences[0])
    assert evaluate.validity(names["tuned"], sequence) == evaluate.validity(names["tuned"], names["key"])


def test_run_all_reads_four_official_formats(tmp_path):
    users = synthetic.generate_dataset(user_count=60, item_count=45, mean_length=12).iter_histories()
    rows = [(user, item, 5, 10**9 + 86400 * step) for user, history in users for step, item in enumerate(history)]
    names = ["ml-1m", "ml-20m", "steam", "beauty"]
    for name in names:
        (tmp_path / presets.PRESETS[name].filename).write_bytes(create_official_file(name, rows))
    project = copy_project(tmp_path / "project")
    variables = (
        f"PYTHON={sys.executable}",
        f"DATA_DIR={tmp_path}",
        "TRAIN_FLAGS=--epochs 1",
        "PREPARE_FLAGS=--min-count 1",
    )
    small = (
        "LENGTHS=5",
        "RATIOS=1",
        "WDRS=0.1",
        "MS=5",
        "TABLE7_KEYS=1",
        "ATTACK_FLAGS=--epochs 1 --num-generated-sequences 9 --generated-length 8",
    )
    result = run_process("./run_all.sh", *variables, *small, cwd=project, env=get_make_environment())
    assert result.returncode == 0, result.stdout[-2000:]
    assert [(row["dataset"], row["profile"]) for row in tables.read_table(project / "out/table2.csv")] == [
        (n, "paper") for n in names
    ]
    assert all(
        row["ours"] for row in tables.read_table(project / "out/compare.csv") if row["table"] in ("table2", "table4")
    )
    controls = {name: next(project.glob(f"out/runs/{name}-*/*/control.pt")) for name in names}
    assert [name for name, path in controls.items() if have_same_weights(path, path.with_name("oracle.pt"))] == [
        "ml-1m"
    ]


def test_benchmark_reports_each_stage(tmp_path, monkeypatch):
    monkeypatch.setitem(bench.GENERATED, "tiny", (200, 150, 8))
    monkeypatch.setattr(bench, "INPUTS", ["tiny"])
    monkeypatch.setattr(bench, "STAGES", {"train bert4rec": bench.STAGES["train bert4rec"]})
    monkeypatch.setattr(bench, "MATRIX_SIZE", 64)
    run_script("bench", "--inputs", "tiny", "--out", tmp_path / "bench.csv")
    *stages, _ = tables.read_table(tmp_path / "bench.csv")
    assert [row["measure"] for row in stages] == ["prepare", "train bert4rec"]
    assert all(float(row["value"]) > 0 and int(row["peak_MB"]) > 0 for row in stages)


def test_wheel_works_beside_user_modules(run, tmp_path):
    built = run_process(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT)
    assert built.returncode == 0, built.stderr
    (wheel,), site, work = (tmp_path / "dist").iterdir(), tmp_path / "site", tmp_path / "work"
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "aow",
        "aow.py",
        "aowkit",
    }
    shipped = {name.split("/")[-1] for name in zipfile.ZipFile(wheel).namelist()}
    assert {path.name for path in ROOT.glob("*.py")} <= shipped
    run_process(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    work.mkdir()
    for name in ("data.py", "models.py"):
        (work / name).write_text("raise SystemExit('the wrong module')")
    (work / "log.txt").write_text(run_script("data", "show", run / "data.npz"))
    there = {"cwd": work, "env": os.environ | {"PYTHONPATH": f"{work}:{site}"}}
    for line in (
        "prepare log.txt --out d",
        "train --data d --out oracle --epochs 3",
        "generate --oracle oracle --out key",
        "train --data d --init oracle --watermark key --out marked",
        "verify --key key --model marked",
    ):
        result = run_process(site / "bin/aow", *line.split(), **there)
        assert result.returncode == 0, result.stderr
    helped = run_process(sys.executable, "-X", "importtime", site / "bin/aow", "--help", **there)
    assert "aowkit.console" in helped.stderr
    assert "verify" in helped.stdout and "torch" not in helped.stderr and "numpy" not in helped.stderr
    assert "ModuleNotFoundError" in run_process(sys.executable, "-c", "import aow.models", **there).stderr


def parse_modules():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("aowkit/**/*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


def list_imports(tree):
    """Every import, including late ones and those under TYPE_CHECKING."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def test_imports_have_no_cycle_and_only_nn_imports_torch():
    graph = {name: list_imports(tree) for name, tree in parse_modules().items()}
    assert "aowkit.grain.keys" in graph["aowkit.api"] and "checkpoints" in graph["aow"]
    graphlib.TopologicalSorter(graph).prepare()  # it raises on a cycle
    scripts = {name for name in graph if not name.startswith("aowkit.")}
    assert len(scripts) <= 15
    for name in graph.keys() - scripts:
        assert graph[name].isdisjoint(scripts), name
        if not name.startswith("aowkit.nn."):
            assert not any(imported.startswith(("torch", "aowkit.nn")) for imported in graph[name]), name
