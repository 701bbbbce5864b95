"""Training budgets, continuing a model on new events, and which data a model may be evaluated on."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from conftest import prepare_dataset, run_script

import aow
import attacks
import checkpoints
import evaluate
import models
import train
from aowkit import synthetic
from aowkit.logs.dataset import Dataset
from aowkit.nn import fast_profile
from aowkit.nn.device import initialize_device
from profiles import Recipe

ML_100K = {"users": 943, "items": 1349, "interactions": 99_287}
ML_20M = {"users": 138_493, "items": 18_345, "interactions": 19_984_024}


@pytest.mark.parametrize("job", ["train", "gro"])
@pytest.mark.parametrize(("summary", "step_count", "fraction"), [(ML_100K, 768, 0.4), (ML_20M, 900, 0.092)])
def test_warm_start_is_budgeted_in_steps(job, summary, step_count, fraction):
    oracle = fast_profile.get_config(summary, "train", False, 32, False)
    warm_start = fast_profile.get_config(summary, job, False, 32, True)
    steps_per_epoch = summary["interactions"] / (32 * warm_start.batch_size)
    assert (warm_start.steps or warm_start.epochs * steps_per_epoch) == pytest.approx(step_count, rel=0.02)
    assert warm_start.learning_rate / oracle.learning_rate == pytest.approx(fraction, abs=0.001)


@pytest.mark.parametrize(("flags", "step_count"), [("--steps 45", 45), ("--steps 20 --longer 2", 40)])
def test_step_budget_ends_within_an_epoch(run, flags, step_count, tmp_path, monkeypatch):
    learning_rates = []
    monkeypatch.setattr(train.Optimizer, "step", lambda _, learning_rate: learning_rates.append(learning_rate))
    run_script("train", "--data", run / "data.npz", *flags.split(), "--out", tmp_path / "model.pt")
    assert len(learning_rates) == step_count
    assert learning_rates[-1] < 0.02 * max(learning_rates)


def test_train_reports_the_epoch_of_the_saved_weights(run, monkeypatch, capsys):
    scores = iter([0.1, 0.3, 0.2])
    monkeypatch.setattr("train.compute_validation_scores", lambda _: [next(scores)])
    train.train(Dataset.load(run / "data.npz"), Recipe(overrides={"epochs": 3}))
    assert "validation score 0.3000 after epoch 2 of 3" in capsys.readouterr().err


def test_train_warns_when_a_target_is_outside_rank_1(run, tmp_path, capsys):
    flags = "--data", run / "data.npz", "--oracle", run / "oracle.pt", "--watermark", run / "paper.key"
    run_script("train", *flags, "--steps", 1, "--out", tmp_path / "model.pt")
    assert "100% of the watermark's targets are outside rank 1" in capsys.readouterr().err


def test_evaluate_raises_when_the_model_trained_on_test_items(run, tmp_path):
    flags = "--data", run / "data.npz", "--steps", 1
    run_script("train", *flags, "--all-events", "--out", tmp_path / "all.pt")
    run_script("train", *flags, "--init", tmp_path / "all.pt", "--out", tmp_path / "continued.pt")
    for name in "all.pt", "continued.pt":
        command = "evaluate", "--model", tmp_path / name, "--data", run / "data.npz"
        with pytest.raises(ValueError, match=r"--all-events.*--other-data"):
            run_script(*command)
        assert "utility" in run_script(*command, "--other-data")


def test_evaluate_raises_when_training_data_differs(run, tmp_path):
    histories = [history for _, history in Dataset.load(run / "data.npz").iter_histories()]
    with pytest.raises(ValueError, match=r"not trained on the training part.*--other-data"):
        evaluate.utility(checkpoints.load(run / "oracle.pt"), Dataset.load(prepare_dataset(tmp_path, histories[1:])))


def test_evaluate_counts_test_items_that_are_excluded_as_seen(tmp_path):
    data = prepare_dataset(tmp_path, [[1, 2, 3, 1], [2, 2, 4, 2], [1, 3, 4, 5]])
    run_script("train", "--data", data, "--steps", 1, "--out", tmp_path / "model.pt")
    command = "evaluate", "--model", tmp_path / "model.pt", "--data", data, "--exclude-seen"
    assert "2 of 3 test items were excluded" in run_script(*command)
    assert json.loads(run_script(*command, "--json"))["excluded_test_items"] == 2


@pytest.mark.parametrize("user_count", [4, 60])
def test_init_keeps_every_item_and_serving_rule(run, user_count, tmp_path):
    shipped = checkpoints.load(run / "grain.pt").with_rule("popular", 1).with_rule("exclude_seen")
    checkpoints.save(shipped, tmp_path / "shipped.pt")
    histories = [["new", *history] for _, history in Dataset.load(run / "data.npz").iter_histories()]
    data = prepare_dataset(tmp_path, histories[:user_count])
    run_script("train", "--data", data, "--init", tmp_path / "shipped.pt", "--out", tmp_path / "updated.pt")
    updated = checkpoints.load(tmp_path / "updated.pt")
    assert updated.items == [*shipped.items, "new"]
    assert updated.rules == shipped.rules
    assert ": watermarked" in run_script("verify", "--key", run / "grain.key", "--model", tmp_path / "updated.pt")
    dataset = Dataset.load(run / "data.npz")
    recall = evaluate.utility(updated, dataset, other_data=True)["recall@10"]
    assert recall > 0.9 * evaluate.utility(shipped, dataset)["recall@10"]


class NegatedScores(models.SASRec):
    def compute_logits(self, states):
        return -F.linear(states, self.table[:-1])


def test_overridden_logits_are_used_in_training_and_distillation(run, monkeypatch):
    monkeypatch.setitem(models.MODELS, "negated", NegatedScores)
    dataset = Dataset.load(run / "data.npz")
    victim = train.train(dataset, Recipe(overrides={"epochs": 6, "negatives": 50}), model="negated")
    student = attacks.distill(victim, Recipe(overrides={"generated_length": 20}))
    assert evaluate.utility(victim, dataset)["recall@10"] > 0.2  # chance gives 0.025
    assert evaluate.utility(student, dataset)["recall@10"] > 0.1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: Recipe("Fast"), "profile='Fast'"),
        (lambda *_: Recipe(overrides={"epoch": 3}), "'epoch', which is not one of"),
        (lambda *_: Recipe(overrides={"epochs": 0}), "must be at least 1, not 0"),
        (lambda *_: initialize_device("mps"), "--device mps cannot be used"),
        (lambda _, oracle: attacks.distill(oracle, queries="wlak"), "queries='wlak'"),
        (lambda dataset, oracle: attacks.finetune(oracle, dataset, ratio=20), "ratio=20"),
        (lambda dataset, oracle: train.train(dataset, oracle=oracle, init=oracle), "pass only one"),
        (lambda dataset, _: train.train(dataset, model="SASRec"), "model='SASRec'"),
        (lambda dataset, _: train.train(dataset, wdr=0.5), "no effect without a watermark"),
    ],
)
def test_python_api_raises_when_an_argument_is_invalid(run, function, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(Dataset.load(run / "data.npz"), checkpoints.load(run / "oracle.pt"))


def test_default_run_ranks_every_target_first_on_synthetic_data():
    dataset = synthetic.generate_dataset()
    oracle = train.train(dataset, device=torch.device("cpu"))
    key = aow.generate(oracle.rank, oracle.popularity, seed=0)
    assert evaluate.validity(train.train(dataset, oracle=oracle, watermark=key), key)["recall@1"] == 1
