"""`make protect`, and the owners' guide that starts with it."""

import json
import os
import re
import sys

import pytest
from conftest import ROOT, copy_project, run_process, run_script

import aow
import checkpoints
import protect
from aowkit import aggregation, files, releases, synthetic

QUICK = "--epochs=6"


@pytest.fixture(autouse=True)
def allow_small_recall_loss(monkeypatch):
    """Keys are random, and on an undertrained model of 200 items some cost over 5% of its recall."""
    monkeypatch.setattr(protect, "MAX_RECALL_LOSS", 20)


def write_log(path, seed=0, users=500, repeats=True):
    histories = synthetic.generate_dataset(users, 200, seed=seed).iter_histories()
    rows = [
        f"{user},{item}\n" for user, history in histories for item in (history if repeats else dict.fromkeys(history))
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("user,item\n" + "".join(rows) + "1,rare\n")


@pytest.fixture(scope="module")
def guide_run(tmp_path_factory):
    """A copy of the project, after the commands of the guide's first section."""
    project = copy_project(tmp_path_factory.mktemp("owner") / "project")
    write_log(project / "clicks.csv", repeats=False)
    guide = (ROOT / "docs/owners.md").read_text().split("\n## ")[1]
    commands = "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).replace(".venv/bin/python", sys.executable)
    result = run_process(
        "bash",
        "-ec",
        commands,
        cwd=project,
        env={"PATH": os.environ["PATH"], "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    return project, result.stdout


def test_owner_guide_produces_release_and_bundle(guide_run):
    project, output = guide_run
    service, rows = (
        checkpoints.load(project / "out/protect/clicks.csv/marked.pt"),
        (project / "clicks.csv").read_text().split(),
    )
    assert output.count("watermarked (p") >= 4 and (project / "bundle/report.md").exists()
    assert re.search(rf"knows {len(service.items)} of the log's 201 items.*--min-count 1", output)
    assert re.search(r"Cost: .*95% interval [-+]\d+\.\d% to [-+]\d+\.\d%", output)
    assert service.counts.sum() == service.dataset["interactions"] > 0.95 * len(rows)  # nothing is held out
    new_user, regular = service.recommend([[], service.items[:50]], 150)
    assert new_user[0] == max(service.popularity, key=service.popularity.get) and set(regular).isdisjoint(
        service.items[:50]
    )
    record = json.loads((project / "out/protect/clicks.csv/releases/1/release.json").read_text())
    assert record["log_sha256"] == files.hash_path(project / "clicks.csv") and len(record["keys"]) == 1
    assert all(aow.Key.load(project / path).commitment == known for path, known in record["keys"].items())


def test_releases_and_keys_are_never_modified(guide_run, monkeypatch):
    monkeypatch.chdir(guide_run[0])
    directory, key = guide_run[0] / "out/protect/clicks.csv", guide_run[0] / "keys/clicks.csv.grain-1.key"

    def read_all_files():
        return {path: path.read_bytes() for path in (*directory.rglob("*"), *key.parent.iterdir()) if path.is_file()}

    before = read_all_files()
    assert "releases/1/marked.pt" in run_script("protect", "clicks.csv", "--model=bert4rec")
    write_log(guide_run[0] / "other/clicks.csv", seed=1)
    with pytest.raises(ValueError, match="another catalog"):
        run_script("protect", "other/clicks.csv")
    with files.lock_directory(directory), pytest.raises(ValueError, match="another run"):
        run_script("protect", "clicks.csv")
    same = "protect", "clicks.csv", "--model=bert4rec"
    for path, message in (
        (key, "is gone"),
        (directory / "releases/1/marked.pt", "not the model"),
    ):
        path.rename("moved")
        with pytest.raises(ValueError, match=f"do not ship.*{message}"):
            run_script(*same)
        os.rename("moved", path)
    key.rename("safe.grain-1.key")
    assert "Ship" in run_script(*same, "--key", "safe.key")
    os.rename("safe.grain-1.key", key)
    for out in directory / "marked.pt", directory / "releases/1/oracle.pt":
        for command in ("mark", "--key", "new.key"), ("models", "export"):
            with pytest.raises(ValueError, match="part of a release"):
                run_script(*command, "--model", ROOT / "tests/stored/fast-v1.pt", "--out", out)
    with pytest.raises(ValueError, match="outside OUT"):
        run_script("protect", "clicks.csv", "--key", "out/my.key")
    assert read_all_files() == before

    write_log(guide_run[0] / "clicks.csv", users=600)
    assert "may repeat seen items" in run_script("protect", "clicks.csv", QUICK)
    assert (directory / "marked.pt").resolve() == directory / "releases/2/marked.pt"
    assert {path for path, content in before.items() if read_all_files()[path] != content} == {directory / "marked.pt"}


def test_release_with_older_key_format_is_followed_by_new_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "log.csv")
    run_script("protect", "log.csv", QUICK)
    record = tmp_path / "out/protect/log.csv/releases/1/release.json"
    record.write_text(record.read_text().replace('"key_version": 3,', ""))
    assert "releases/2/marked.pt" in run_script("protect", "log.csv", QUICK) and record.exists()


def test_protect_releases_nothing_after_a_clear_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(protect, "measure_cost", lambda *_: (10, aggregation.RelativeChange(-25, -40, -10)))
    write_log(tmp_path / "log.csv")
    with pytest.raises(ValueError, match=r"do not ship.*-40.0% to -10.0%"):
        run_script("protect", "log.csv", QUICK)
    assert not [*tmp_path.rglob("marked.pt"), *tmp_path.rglob("*.key")]


def test_key_number_matches_the_release_in_a_second_output_directory(tmp_path):
    (tmp_path / "shop.grain-1.key").touch()
    directory = releases.ReleaseDirectory(tmp_path / "second")
    for number in 1, 2:
        path, tag = directory.choose_key_path(tmp_path / "shop.key")
        assert path.name == f"shop-2.grain-{number}.key"
        (directory.root / "new").mkdir(parents=True)
        (directory.root / "new/marked.pt").touch()
        directory.add_release(directory.root / "new", {"key_tag": tag})


def test_continued_release_keeps_items_and_rules_and_matches_only_its_own_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "week1.csv", repeats=False)
    rows = (tmp_path / "week1.csv").read_text().splitlines()[:60] + [f"{user},new" for user in range(1, 6)]
    (tmp_path / "week2.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match="no release to continue"):
        run_script("protect", "week2.csv", "--continue")
    run_script("protect", "week1.csv", "--name", "shop", QUICK)
    for _ in range(2):
        assert "releases/2/marked.pt" in run_script("protect", "week2.csv", "--name", "shop", "--continue")
    first, second = (checkpoints.load(f"out/protect/shop/releases/{number}/marked.pt") for number in (1, 2))
    assert (second.items, second.rules) == ([*first.items, "new"], first.rules)
    keys = "keys/shop.grain-1.key", "keys/shop.grain-2.key"
    output = run_script("verify", "--key", *keys, "--model", "out/protect/shop/marked.pt", "--top-k", 10, "--json")
    assert [json.loads(line)["verdict"] for line in output.splitlines()] == ["not-detected", "watermarked"]


def test_mark_and_train_raise_when_the_model_is_already_watermarked(run, tmp_path):
    training_flags = "--data", run / "data.npz", "--steps", 1, "--out", tmp_path / "continued.pt"
    run_script("train", *training_flags, "--init", run / "grain.pt")
    for model in run / "grain.pt", tmp_path / "continued.pt":
        with pytest.raises(ValueError, match="already has grain"):
            run_script("mark", "--model", model, "--key", tmp_path / "key", "--out", tmp_path / "twice.pt")
    for model in run / "grain.pt", run / "spread.pt":
        with pytest.raises(ValueError, match="already has another watermark"):
            run_script("train", *training_flags, "--init", model, "--watermark", run / "paper.key")
    run_script("train", *training_flags, "--init", run / "paper.pt", "--watermark", run / "paper.key")
    with pytest.raises(ValueError, match="another licensee's model"):
        run_script("mark", "--model", run / "oracle.pt", "--key", tmp_path / "key", "--out", tmp_path / "continued.pt")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "continued.pt",
        "continued.pt.metrics.csv",
        "continued.pt.settings.json",
    ]


def test_unnumbered_model_is_kept_as_release_zero(tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "marked.pt").write_text("old")
    (tmp_path / "new/marked.pt").write_text("new")
    releases.ReleaseDirectory(tmp_path).add_release(tmp_path / "new", {})
    assert [(tmp_path / name / "marked.pt").read_text() for name in ("releases/0", "releases/1", "")] == [
        "old",
        "new",
        "new",
    ]


def test_cost_matches_worked_example_and_description():
    change = aggregation.compute_relative_change([1, 1, 1, 1], [1, 1, 1, 0])
    assert change == pytest.approx((-25, -25 - 49, -25 + 49))
    assert "too small to measure" in protect.describe_cost(7, change)
    assert "by -1.0% (95% interval -2.0% to +0.0%)" in protect.describe_cost(7, aggregation.RelativeChange(-1, -2, 0))


def test_sanitize_filename_keeps_unicode_letters():
    assert [releases.sanitize_filename(name) for name in ("销售.csv", "été 1;.csv")] == ["销售.csv", "été_1_.csv"]
