"""The make files' graph in a tiny form, and the tables that it writes."""

import csv
import os
import select
import subprocess
import sys

import pytest
from conftest import ROOT, copy_project, get_make_environment, list_made_files, run_make, run_process, run_script

from aowkit import aggregation, latex, synthetic, tables
from aowkit.rows import format_cells

QUICK = "ATTACK_FLAGS=--epochs 1 --generated-length 8"
TINY = "LENGTHS=5", "RATIOS=1", "WDRS=0.5", "MS=1000", "TABLE7_KEYS=2", "MARKS=paper spread", "ATTACKS=prune", QUICK


@pytest.fixture(scope="module")
def grid(run, tmp_path_factory):
    """`make all` on a user's own file, whose name a spreadsheet would take for a formula."""
    directory = tmp_path_factory.mktemp("grid")
    (directory / "+own.txt").write_text(run_script("data", "show", run / "data.npz"))
    variables = f"OUT={directory}/out", f"DATASETS={directory}/+own.txt", "TRAIN_FLAGS=--model=sasrec --epochs 6", *TINY
    return directory, variables, run_make("all", "robustness", *variables)


def test_all_makes_each_file_once_and_prints_table2(grid):
    directory, _, result = grid
    assert len(list_made_files(result)) == len(set(list_made_files(result))) > 30
    assert "table2.csv:" in result.stdout
    for name in ("figure2", "figure3", "figure4", "robustness"):
        assert (directory / f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (directory / f"out/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_tables_have_expected_contents(grid):
    result = {
        path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in (grid[0] / "out").glob("*.csv")
    }
    assert len(result.pop("compare")) == 834
    labels = {
        (row["dataset"], row["model"], row["profile"], row["seen_items"]) for rows in result.values() for row in rows
    }
    assert labels == {("'+own", "sasrec", "fast", "ranked")}
    (main,), (ranges,) = result["table2"], result["table7"]
    assert (result["table1"][0]["users"], result["table1"][0]["items"]) == ("900", "400")
    assert (main["validity_R@1"], main["oracle_validity_R@100"]) == ("100.00", "0.00")
    assert [(row["method"], row["n=5"]) for row in result["table3"]] == [("cold", "100.00"), ("pop", "100.00")]
    columns = "oracle_R@10", "GRO_R@10", "AOW_R@10", "control_R@10"
    assert [row["R@10"] for row in result["table4"]] == [main[column] for column in columns]
    assert min(float(row["R@10"]) for row in result["table4"]) > 30
    assert result["table5"][0]["R@10"] == main["distilled_validity_R@10"]
    assert (result["table6"][0]["data_size"], result["table6"][0]["R@10"]) == ("1", main["finetuned_validity_R@10"])
    assert float(ranges["bottom-100"]) < 10 < 30 < float(ranges["top-100"])
    assert ([row["WDR"] for row in result["figure3"]], [row["M"] for row in result["figure4"]]) == (["0.5"], ["281"])
    assert {row["scheme"] for row in result["robustness"]} == {"paper", "spread"}
    for row in result["robustness"]:
        if row["scheme"] == "spread" or row["attack"] != "prune":
            assert row["verdict@100"] == ("not-detected" if "innocent" in row["attack"] else "watermarked")


def test_tracing_cost_and_audit_have_expected_contents(grid):
    directory, variables, _ = grid
    list_made_files(run_make("tracing", "cost", "audit", *variables, "AUDIT_KEYS=3", "ATTACK_FLAGS="))
    rows = tables.read_table(directory / "out/tracing.csv")
    accused = {(row["attack"], row["licensee"]) for row in rows if row["verdict@100"] == "watermarked"}
    assert len(rows) == 60 and accused == {("none", "1"), ("distill", "1"), ("average", "1"), ("average", "2")}
    (paper, _), (main,) = tables.read_table(directory / "out/cost.csv"), tables.read_table(directory / "out/table2.csv")
    assert (paper["control_R@10"], paper["marked_R@10"]) == (main["control_R@10"], main["AOW_R@10"])
    audited = tables.read_table(directory / "out/audit.csv")
    assert len(audited) == 8 + 8 + 10
    assert all(
        row["share_p<=0.001"] == ("1.0000" if row["suspect"] == "guilty control" else "0.0000") for row in audited
    )


def test_survival_and_gro_use_longer_budgets(grid):
    directory, variables, _ = grid
    result = run_make("survival", "gro", *variables, "LONGER=1 3", "GRO_LONGER=0.5")
    list_made_files(result)
    short, long = tables.read_table(directory / "out/survival.csv")
    assert (short["budget"], long["budget"]) == ("1", "3") and float(long["utility_R@10"]) > float(
        short["utility_R@10"]
    )
    assert [row["victim"] for row in tables.read_table(directory / "out/gro.csv")] == ["Oracle", "GRO"]
    assert result.stderr.count("after epoch 3") == 3  # the longer student, the oracle and GRO


def test_make_remakes_only_missing_or_changed_files(grid):
    directory, variables, _ = grid
    list_made_files(run_make("table3", *variables))
    assert list_made_files(run_make("table3", *variables)) == []
    next(directory.rglob("pop-5.pt")).unlink()
    assert list_made_files(run_make("table3", *variables)) == ["pop-5.pt"]  # it comes out the same, so the table stands
    source = directory / "+own.txt"
    source.write_text(source.read_text() + "late 1 2 3 4 5\n")
    os.utime(source, (0, 0))
    assert list_made_files(run_make("table1", *variables)) == ["data.npz", "table1.csv"]
    assert tables.read_table(directory / "out/table1.csv")[0]["users"] == "901"


def test_make_remakes_data_when_preset_file_changes(tmp_path):
    project, variables = copy_project(tmp_path / "project"), ("DATASETS=beauty", f"DATA_DIR={tmp_path}/my data")
    source = tmp_path / "my data/ratings_Beauty.csv"
    source.parent.mkdir()
    for users in (6, 9):
        source.write_text("".join(f"A{user},B{item},5.0,1369699200\n" for user in range(users) for item in range(5)))
        os.utime(source, (0, 0))
        assert list_made_files(run_make("table1", *variables, cwd=project)) == ["data.npz", "table1.csv"]
        assert tables.read_table(project / "out/table1.csv")[0]["users"] == str(users)


def write_sequence_file(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    users = synthetic.generate_dataset(user_count=60, item_count=45, seed=seed).iter_histories()
    path.write_text("".join(f"{user} {' '.join(items)}\n" for user, items in users))
    return path


def test_make_remakes_only_jobs_that_use_edited_code(tmp_path):
    project = copy_project(tmp_path / "project")
    variables = (
        "demo",
        f"DATASETS={write_sequence_file(tmp_path / 'own.txt')}",
        "OUT=./x",
        "TRAIN_FLAGS=--epochs 1",
        QUICK,
    )

    def make_after_edit(name, old, new):
        assert old in (project / name).read_text()
        (project / name).write_text((project / name).read_text().replace(old, new, 1))
        return run_make(*variables, cwd=project)

    assert "oracle.pt" in list_made_files(run_make(*variables, cwd=project))
    (project / "adapter.py").write_text("pass")
    assert list_made_files(make_after_edit("train.py", "import torch", "import torch  # a comment")) == []
    assert (
        list_made_files(make_after_edit("aowkit/schemes.py", "SHORT_PROBE_COUNT = 20", "SHORT_PROBE_COUNT = 21")) == []
    )
    assert list_made_files(make_after_edit("aowkit/logs/text_file.py", "2**18", "2**17")) == ["data.npz"]
    assert "cold-5.key" in list_made_files(
        make_after_edit("aowkit/keystore.py", "os.fsync(file.fileno())", "os.fsync(file)")
    )
    result = make_after_edit("aowkit/nn/objectives.py", "MARGIN = 0.5", "MARGIN = 0.6")
    assert list_made_files(result) == ["cold-5+distill.pt", "demo.csv"]
    assert "cold-5+distill.pt again: MARGIN in aowkit/nn/objectives.py changed" in result.stdout
    assert len(list(project.glob("x/runs/*/*/*/replaced/cold-5+distill.pt-*/cold-5+distill.pt"))) == 1
    assert list_made_files(make_after_edit("experiments.mk", ")e-2", ")e-1")) == ["cold-5+finetune-01.pt", "demo.csv"]

    assert make_after_edit("experiments.mk", ")e-1", ")e+1").returncode == 2
    assert not (project / "x/demo.csv").exists()
    assert (project / "x/previous/demo.csv").exists()


def test_runs_with_other_flags_are_kept_side_by_side_and_named(tmp_path):
    variables = "demo", f"DATASETS={write_sequence_file(tmp_path / 'own.txt')}", f"OUT={tmp_path}/out"
    for train_flags in "--epochs 1", "--epochs 2":
        assert "oracle.pt" in list_made_files(run_make(*variables, f"TRAIN_FLAGS={train_flags}", QUICK))
    remade = list_made_files(run_make(*variables, "TRAIN_FLAGS=--epochs 1", f"{QUICK} --dropout 0.1"))
    assert set(remade) == {"cold-5+distill.pt", "cold-5+finetune-01.pt", "demo.csv"}
    assert list_made_files(run_make(*variables, "TRAIN_FLAGS=--epochs 1", QUICK)) == []
    row = tables.read_table(tmp_path / "out/demo.csv")[0]
    assert (row["train_flags"], row["attack_flags"]) == ("--epochs 1", "--epochs 1 --generated-length 8")


def test_datasets_with_same_filename_stay_separate(tmp_path):
    sources = " ".join(str(write_sequence_file(tmp_path / name / "log.txt", seed)) for seed, name in enumerate("ab"))
    list_made_files(run_make("table1", f"DATASETS={sources}", f"OUT={tmp_path}", "LAUNCH="))
    first, second = tables.read_table(tmp_path / "table1-mean.csv")
    assert "a_log.txt" in first["dataset"] and "b_log.txt" in second["dataset"] and first["seeds"] == "1"


def test_lock_excludes_second_make_and_sigterm_ends_jobs(tmp_path):
    os.mkfifo(tmp_path / "alive")  # the job holds it open
    (tmp_path / "launch").write_text(f"exec sleep 60 > {tmp_path}/alive")
    variables = "table1", f"OUT={tmp_path}", f"PYTHON={sys.executable}"
    first = subprocess.Popen(["make", *variables, f"LAUNCH=sh {tmp_path}/launch"], cwd=ROOT, env=get_make_environment())
    with open(tmp_path / "alive") as alive:
        assert "another run is working" in run_make(*variables).stderr
        first.terminate()
        assert select.select([alive], [], [], 30)[0] and alive.read() == ""
    first.wait()


@pytest.mark.parametrize(("seed", "message"), [("1" * 13, "whole number"), ("x", "whole number"), ("1 1", "once")])
def test_make_rejects_invalid_seed(seed, message):
    assert message in run_make("-n", "table1", f"SEED={seed}").stderr


@pytest.mark.parametrize("out", ["my results", "", "*", "my;x"])
def test_make_rejects_out_with_shell_characters(out, tmp_path):
    result = run_make("-n", "clean", f"OUT={out}")
    assert result.returncode == 2 and "OUT must name one directory" in result.stderr and "rm" not in result.stdout


def test_clean_removes_only_generated_files(tmp_path):
    kept = [tmp_path / "runs/notes.txt", tmp_path / "protect/log/marked.pt", tmp_path / "mine.csv"]
    for path in [*kept, tmp_path / "runs/ml-1m-1/bert4rec-fast-seed0/oracle.pt", tmp_path / "table2.csv"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    list_made_files(run_make("clean", f"OUT={tmp_path}"))
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(kept)


def test_job_count_follows_gpus_and_launch_prefixes_jobs(tmp_path):
    assert "launched" in run_make("table1", f"OUT={tmp_path}", """LAUNCH=sh -c 'echo launched; "$$@"' sh""").stdout
    assert " -j12 " in run_make("-n", "table1", f"OUT={tmp_path}", CUDA_VISIBLE_DEVICES="0,1,2").stdout
    assert " -j5 " in run_make("-n", "table1", f"OUT={tmp_path}", "JOBS=5").stdout


def run_installer(directory, **scripts):
    """Run install.sh with each named interpreter replaced by a shell script."""
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}")
        (directory / name).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}"}
    return run_process(ROOT / "install.sh", directory / "venv", ROOT / "requirements.txt", env=environment)


OLD_PYTHON = '[ "$1" = --version ] && echo Python 3.9.6'


def test_install_names_a_python_that_is_too_old(tmp_path):
    result = run_installer(tmp_path, python3=OLD_PYTHON, **{"python3.15": "exit 127"})
    assert result.returncode == 2 and "3.15 or later, and python3 is Python 3.9.6" in result.stderr


def test_install_names_missing_older_python(tmp_path):
    result = run_process(ROOT / "install.sh", tmp_path / "venv", "peer.txt", "3.0")
    assert result.returncode == 2 and "peer.txt needs python3.0 on PATH" in result.stderr


def test_install_prefers_python3_15_to_python3(tmp_path):
    script = 'if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; else echo "3.15 ran $*"; fi'
    result = run_installer(tmp_path, python3=OLD_PYTHON, **{"python3.15": script})
    assert "3.15 ran -m pip install" in result.stdout
    assert (tmp_path / "venv/installed").exists()


def test_average_over_seeds_gives_mean_deviation_and_latex():
    rows = [
        {"dataset": "a_b&c", "seed": seed, "method": "cold", "R@1": value} for seed, value in enumerate(("1", "2", "6"))
    ]
    (mean,) = aggregation.average_over_seeds(rows)
    assert mean == {"dataset": "a_b&c", "method": "cold", "seeds": 3, "R@1": 3, "R@1_sd": pytest.approx(7**0.5)}
    other = mean | {"method": "pop"}
    text = latex.format_floats("table3", list(map(format_cells, [mean, other])))
    assert r"a\_b\&c. Mean of 3 seeds" in text and r"cold & 3.00{\tiny$\pm$2.6} \\" in text and r"\toprule" in text


def test_average_over_seeds_gives_largest_p_and_verdict_count():
    rows = [
        {"seed": 0, "p@10": "1e-831", "verdict@10": "watermarked"},
        {"seed": 1, "p@10": "2e-400", "verdict@10": "x"},
    ]
    assert aggregation.average_over_seeds(rows) == [{"seeds": 2, "p@10": "2e-400", "detected@10": "1 of 2"}]


def test_compare_with_paper_pairs_means_with_published_values(tmp_path):
    rows = [
        {"dataset": "beauty", "seed": seed, "method": "pop", "n=20": value} for seed, value in enumerate((90.0, 100.0))
    ]
    tables.write_table(tmp_path / "table3.csv", rows)
    actual, published = (tables.read_table(path / "table3.csv") for path in (tmp_path, ROOT / "published"))
    (row,) = (row for row in aggregation.compare_with_paper("table3", actual, published) if row["ours"])
    assert (row["case"], row["measure"], row["paper"], row["ours"]) == ("method=pop", "n=20", "93.89", 95)


def test_compare_with_paper_keeps_the_name_of_a_dataset_variant():
    rows = [{"dataset": "steam-sasrec", "seed": "0", "AOW_R@10": "12"}]
    published = tables.read_table(ROOT / "published/table2.csv")
    (row,) = (row for row in aggregation.compare_with_paper("table2", rows, published) if row["ours"])
    assert (row["dataset"], row["paper"], row["ours"]) == ("steam-sasrec", "19.90", 12)


@pytest.mark.parametrize("name", ["=1+1", "@x", "-2", "007", "1e5", "3/4", "TRUE", "'quoted", "\tx"])
def test_table_escapes_spreadsheet_formulas(name, tmp_path):
    tables.write_table(tmp_path / "t.csv", [{"dataset": name, "change": -1.5}])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == f"'{name},-1.50"
    assert tables.read_table(tmp_path / "t.csv")[0]["dataset"] == name
