"""What a researcher can see of a run: its metrics, its settings, its watermark and its plan."""

import json
import re

import pytest
import torch
from conftest import list_made_files, run_make, run_script

import aow
import checkpoints
import evaluate
import train
from aowkit import synthetic, tables
from aowkit.logs.dataset import Dataset
from profiles import Recipe


def test_training_writes_metrics_by_epoch(run):
    rows = tables.read_table(run / "paper.pt.metrics.csv")
    assert [int(row["epoch"]) for row in rows] == list(range(1, len(rows) + 1))
    assert 0 < float(rows[-1]["loss"]) < float(rows[0]["loss"])
    assert float(rows[-1]["watermark_ndcg@10"]) == 1 > float(rows[-1]["validation_ndcg@10"]) > 0


def test_training_writes_resolved_settings_outside_the_checkpoint(run):
    text = (run / "paper.pt.settings.json").read_text()
    settings = json.loads(text)
    assert (settings["training"]["wdr"], settings["versions"]["torch"]) == (0.1, torch.__version__)
    assert settings["total_steps"] == int(tables.read_table(run / "paper.pt.metrics.csv")[-1]["step"])
    assert aow.Key.load(run / "paper.key").secret.hex() not in text
    assert b"paper.key" not in (run / "paper.pt").read_bytes()


def test_show_prints_watermark_and_ranks_without_secret(run):
    key = aow.Key.load(run / "paper.key")
    marked, unmarked = (
        run_script("aow", "show", run / "paper.key", "--model", run / name) for name in ("paper.pt", "oracle.pt")
    )
    assert key.secret.hex() not in marked and all(item in marked for item in key.sequences[0])
    assert re.findall(r"rank (\d+)", marked) == ["1"] * 4
    assert min(map(int, re.findall(r"rank (\d+)", unmarked))) > 100


def test_agreement_is_overlap_of_top_k_lists(run):
    dataset = Dataset.load(run / "data.npz")
    histories = [history[:-1] for _, history in dataset.iter_histories()]
    lists = [checkpoints.load(run / name).recommend(histories, 10) for name in ("oracle.pt", "grain.pt")]
    expected = sum(len(set(first) & set(second)) for first, second in zip(*lists, strict=True)) / len(histories) / 10
    models = checkpoints.load(run / "grain.pt"), checkpoints.load(run / "oracle.pt")
    assert evaluate.compute_agreement(*models, dataset)["agreement@10"] == pytest.approx(expected, abs=1e-6)


def test_weighted_loss_embeds_watermark_without_copies(run):
    dataset, oracle = Dataset.load(run / "data.npz"), checkpoints.load(run / "oracle.pt")
    key = aow.Key.load(run / "paper.key")
    objective = train.create_objective(dataset, Recipe(), init=oracle, watermark=key, weighted_loss=True)
    assert len(objective.loader.histories) == len(dataset.users)
    assert evaluate.validity(train.fit_model(objective), key)["recall@1"] == 1


def test_validation_weight_weighs_the_watermark_score(run, monkeypatch):
    monkeypatch.setattr("train.compute_validation_scores", lambda _: [0.2, 1.0])
    key = aow.Key.load(run / "paper.key")
    objective = train.create_objective(Dataset.load(run / "data.npz"), watermark=key, validation_weight=3)
    state = train.TrainingState(epoch_metrics=[{}])
    train.validate_epoch(objective, state)
    assert state.validation_scores == [pytest.approx(0.8)]


def test_sweep_gives_one_table_and_one_figure_and_dry_run_makes_nothing(tmp_path):
    users = synthetic.generate_dataset(user_count=60, item_count=45).iter_histories()
    (tmp_path / "own.txt").write_text("".join(f"{user} {' '.join(items)}\n" for user, items in users))
    arguments = "table3", "curves", f"DATASETS={tmp_path}/own.txt", f"OUT={tmp_path}/out", "LENGTHS=5"
    arguments += "TRAIN_FLAGS=--epochs 2", "SWEEP=--lr=0.001 --lr=0.01,--dropout=0.3"
    plan = run_make(*arguments, "DRY_RUN=1")
    assert "14 jobs would run" in plan.stdout and not (tmp_path / "out").exists()

    result = run_make(*arguments)
    assert len(list_made_files(result)) == 14 and "job 14 of 14" in result.stdout
    flags = {row["train_flags"] for row in tables.read_table(tmp_path / "out/table3.csv")}
    assert len(flags) == 2 and any("--lr=0.01 --dropout=0.3" in text for text in flags)
    assert (tmp_path / "out/curves.png").stat().st_size > 10_000
    assert "0 jobs would run" in run_make(*arguments, "DRY_RUN=1").stdout
    assert (tmp_path / "out/table3.csv").exists()
