"""train.py, through its command line."""

import contextlib
import json
import os
import random
import re
import sys
from dataclasses import replace

import pytest
import torch
from conftest import MODELS, ROOT, have_same_weights, prepare_dataset, run_process, run_script

import aow
import checkpoints
import evaluate
import profiles
import train
from aowkit import console, synthetic
from aowkit.logs.dataset import Dataset
from aowkit.nn import kernels
from aowkit.nn.batches import TrainingBatchLoader, split_into_windows
from aowkit.nn.resume import ResumeFile
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.nn.training_config import TrainingConfig

EXACT = "--device", "cpu"  # a GPU adds in no fixed order, so its runs differ by rounding


def run_evaluate(model, *flags):
    return json.loads(run_script("evaluate", "--model", model, "--json", *flags))


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize(
    "flags", ["", "--profile paper --max-len 12 --batch-size 16 --epochs 40 --dropout 0 --lr 3e-3"]
)
def test_models_learn_deterministic_sequence(model_name, flags, tmp_path):
    data = prepare_dataset(tmp_path, [[(user + step) % 30 for step in range(5 + user % 7)] for user in range(210)])
    run_script("train", "--data", data, "--model", model_name, "--out", tmp_path / "m.pt", *flags.split())
    assert run_evaluate(tmp_path / "m.pt", "--data", data)["utility"]["recall@1"] > 0.95


def test_oracle_doubles_popularity_baseline(run):
    data = Dataset.load(run / "data.npz")
    targets = split_leave_one_out(Sequences.from_dataset(data)).test.get_last_items()
    popularity = (
        torch.isin(targets, torch.tensor(list(evaluate.get_training_popularity(data).values())).topk(10).indices)
        .float()
        .mean()
    )
    assert run_evaluate(run / "oracle.pt", "--data", run / "data.npz")["utility"]["recall@10"] > 2 * popularity > 0


def test_only_watermarked_model_recalls_targets(run):
    flags = "--data", run / "data.npz", "--watermark", run / "paper.key"
    oracle, marked = run_evaluate(run / "oracle.pt", *flags), run_evaluate(run / "paper.pt", *flags)
    assert (oracle["validity"]["recall@100"], marked["validity"]["recall@1"]) == (0, 1)
    assert marked["utility"]["recall@10"] > 0.95 * oracle["utility"]["recall@10"]


def create_objective(run, profile="fast", key=None, **job):
    watermark = key and aow.Key.load(run / key)
    return train.create_objective(Dataset.load(run / "data.npz"), profiles.Recipe(profile), watermark=watermark, **job)


@pytest.mark.parametrize("profile", ["fast", "paper"])
def test_paper_key_adds_shuffled_copies(run, profile):
    objective = create_objective(run, profile, "paper.key", model="sasrec", wdr=0.5)
    (sequence,) = aow.Key.load(run / "paper.key").sequences
    sequence = [objective.service.item_index[item] for item in sequence]
    assert objective.loader.histories.tolist().count(sequence) == 450
    assert objective.validation_sets[1].tolist() == [sequence[:end] for end in (2, 3, 4, 5)]
    for examples in objective.iter_batches():
        assert ((examples.inputs.tokens == sequence[1]) & (examples.targets == sequence[2])).any()
    real, marked = (
        evaluate.compute_metrics(objective.service.rank_last_items(cases))["ndcg@10"]
        for cases in objective.validation_sets
    )
    assert train.compute_validation_scores(objective) == pytest.approx([real, marked])


def test_spread_key_adds_minimum_copies(run):
    objective, key = (
        create_objective(run, key="spread.key"),
        aow.Key.load(run / "spread.key"),
    )
    histories = objective.loader.histories.tolist()[900:]
    assert {
        histories.count([objective.service.item_index[item] for item in sequence]) for sequence in key.sequences
    } == {20}
    assert run_evaluate(run / "spread.pt", "--watermark", run / "spread.key")["validity"]["recall@10"] > 0.9


def test_paper_masking_follows_authors():
    settings = TrainingConfig(
        batch_size=2,
        max_len=8,
        mask_probability=1,
        max_masked_count=3,
        random_token_probability=0,
        keep_token_probability=0,
    )
    (examples,) = TrainingBatchLoader(
        Sequences.from_lists([[5, 5, 6, 5, 7, 8], [1, 1]]), settings, 9, False
    ).iter_batches(torch.Generator())
    (short, long), expected = sorted(examples.inputs.tokens.tolist()), examples.weights > 0
    assert (short[:2], long[:6]) == ([9, 1], [9, 5, 9, 5, 9, 8])
    assert sorted(examples.targets[expected].tolist()) == [1, 5, 6, 7]


def test_architecture_flags_apply_and_validation_is_logged(run, tmp_path, capsys):
    flags = "--data", run / "data.npz", "--epochs", 2, "--out", tmp_path / "m.pt"
    run_script("train", *flags, "--width", 24, "--blocks", 3, "--heads", 4)
    model = checkpoints.load(tmp_path / "m.pt").model
    assert (model.table.shape[1], len(model.blocks), model.config.heads, model.config.feed_forward_size) == (
        24,
        3,
        4,
        96,
    )
    assert "after epoch 2 of 2; it was still improving" in capsys.readouterr().err
    for more, message in (
        (("--width", 9), "not divisible"),
        (("--init", run / "oracle.pt", "--blocks", 3), "--init keeps"),
    ):
        with pytest.raises(ValueError, match=message):
            run_script("train", *flags, *more)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("flags", ["", "--profile paper", "--gro", "--gro --profile paper", "--negatives 4"])
def test_train_accepts_users_with_one_or_two_events(model_name, flags, tmp_path):
    data = prepare_dataset(tmp_path, [[1], [2, 3], [4, 5, 6], [1, 2, 3, 4, 5, 6], [6]])
    run_script(
        "train", "--data", data, "--model", model_name, "--epochs", 2, "--out", tmp_path / "m.pt", *flags.split()
    )
    service = checkpoints.load(tmp_path / "m.pt")
    assert service.counts.tolist() == [1, 2, 1, 2, 0, 0]
    assert evaluate.compute_test_ranks(service, Dataset.load(data)).isfinite().tolist() == [True] * 3


def test_train_raises_when_data_is_too_small(tmp_path):
    with pytest.raises(ValueError, match="too little to train on"):
        run_script("train", "--data", prepare_dataset(tmp_path, [[1], [2, 3]]), "--out", tmp_path / "m.pt")


def test_test_items_change_neither_weights_nor_key(run, tmp_path):
    histories = [history for _, history in Dataset.load(run / "data.npz").iter_histories()]
    lasts = random.Random(0).sample([history[-1] for history in histories], len(histories))
    changed = [[*history[:-1], last] for history, last in zip(histories, lasts, strict=True)]
    hashes = []
    for name, rows, seed in (("a", histories, 0), ("b", changed, 0), ("c", histories, 1)):
        model = tmp_path / f"{name}.pt"
        run_script(
            "train",
            "--data",
            prepare_dataset(tmp_path, rows, name),
            "--epochs",
            2,
            "--seed",
            seed,
            *EXACT,
            "--out",
            model,
        )
        hashes.append(run_script("aow", "generate", "--oracle", model, "--seed", 0, "--out", tmp_path / f"{name}.key"))
    assert have_same_weights(tmp_path / "a.pt", tmp_path / "b.pt") and hashes[0] == hashes[1]
    assert not have_same_weights(tmp_path / "a.pt", tmp_path / "c.pt")


@pytest.mark.parametrize("extra", ["--gro", "--init {run}/oracle.pt --watermark {run}/paper.key"])
def test_killed_run_resumes_to_same_weights(run, extra, tmp_path, monkeypatch, capsys):
    flags = f"--data {run}/data.npz --epochs 3 --wdr 0.4 --skip-unused --dropout 0.1 {extra.format(run=run)}".split()
    flags += [*EXACT, "--out"]
    run_script("train", *flags, tmp_path / "whole.pt")
    save = ResumeFile.save_state

    def save_and_die(resume, *state):
        resume.next_save_time = 0
        save(resume, *state)
        raise KeyboardInterrupt

    for changed, expected in (([], "resuming after epoch 1"), (["--seed", 5], "afresh"), ([], "other code")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            if expected == "other code":
                edited = {"train.py": {"sha256": "", "executed": ["fit_model"], "hashes": {"fit_model": "edited"}}}
                patch.setattr("aowkit.code_record.create_record", edited.copy)
            patch.setattr(ResumeFile, "save_state", save_and_die)
            run_script("train", *changed, *flags, tmp_path / "cut.pt")
        run_script("train", *flags, tmp_path / "cut.pt")
        assert expected in capsys.readouterr().err
        assert have_same_weights(tmp_path / "whole.pt", tmp_path / "cut.pt")
        assert not (tmp_path / "cut.pt.resume").exists()


def test_two_gloo_processes_equal_one(run, tmp_path, capsys):
    flags = f"--data {run}/data.npz --init {run}/oracle.pt --watermark {run}/paper.key --epochs 1 --float32 --dropout 0"
    flags += " --device cpu"
    run_script("train", *flags.split(), "--out", tmp_path / "one.pt")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    result = run_process(*torchrun, ROOT / "train.py", *flags.split(), "--out", tmp_path / "two.pt", timeout=300)
    assert result.returncode == 0, result.stderr
    scores = [float(re.search(r"score (\S+)", said)[1]) for said in (capsys.readouterr().err, result.stderr)]
    assert scores[0] == pytest.approx(scores[1], abs=0.005)
    start, one, two = (
        checkpoints.load(path).model.table for path in (run / "oracle.pt", *sorted(tmp_path.glob("*.pt")))
    )
    assert (one - two).norm() < 0.01 * (one - start).norm()


@pytest.mark.parametrize("job", [{}, {"model": "sasrec"}, {"gro": True}, {"key": "spread.key"}, {"profile": "paper"}])
def test_step_never_synchronizes_with_device(run, job, monkeypatch):
    """The meta device holds no values, so any host synchronisation raises. It also takes the branches CUDA takes."""

    def move_to_meta(value):
        if isinstance(value, tuple):
            return value._make(map(move_to_meta, value))
        return value if value is None else value.to("meta")

    objective = create_objective(run, **job)
    batch = move_to_meta(next(objective.iter_batches()))
    monkeypatch.setattr(kernels, "get_compute_dtype", lambda like: like.dtype)  # autocast does not know this device
    monkeypatch.setattr("models.get_compute_dtype", kernels.get_compute_dtype)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    objective.to("meta").compute_loss(batch).backward()
    assert objective.model.table.grad.is_meta


def test_train_raises_when_validity_is_below_threshold(run, tmp_path):
    flags = "--data", run / "data.npz", "--watermark", run / "spread.key", "--wdr", 0.05, "--epochs", 1
    with pytest.raises(ValueError, match="below the threshold"):
        run_script("train", *flags, "--out", tmp_path / "m.pt")
    assert (tmp_path / "m.pt.failed").exists() and not (tmp_path / "m.pt").exists()


def test_key_and_oracle_work_on_updated_catalog(run, tmp_path, capsys):
    gone = aow.Key.load(run / "spread.key").probes[0].target
    histories = [history for _, history in Dataset.load(run / "data.npz").iter_histories()]
    histories = [[f"new{n % 20}"] + [item for item in history if item != gone] for n, history in enumerate(histories)]
    data, flags = prepare_dataset(tmp_path, histories), ("--watermark", run / "spread.key")
    run_script("train", "--data", data, "--init", run / "oracle.pt", *flags, "--out", tmp_path / "m.pt")
    assert gone in checkpoints.load(tmp_path / "m.pt").items
    assert run_evaluate(tmp_path / "m.pt", *flags)["validity"]["recall@10"] > 0.8
    results = (run_evaluate(run / "oracle.pt", "--data", path, "--other-data") for path in (run / "data.npz", data))
    old, new = (result["utility"]["recall@10"] for result in results)
    assert new == pytest.approx(old, abs=0.03)


@pytest.mark.parametrize("prefix", ["", "other-"])
def test_unrelated_catalog_with_same_ids_is_refused(run, prefix, tmp_path):
    other = synthetic.generate_dataset(user_count=900, item_count=400, seed=1)
    data = prepare_dataset(tmp_path, [[prefix + item for item in history] for _, history in other.iter_histories()])
    for flags in (("--watermark", run / "paper.key"), ("--init", run / "oracle.pt")):
        with pytest.raises(ValueError, match="another catalog"):
            run_script("train", "--data", data, *flags, "--out", tmp_path / "m.pt")
    with pytest.raises(ValueError, match="another catalog"):
        run_evaluate(run / "oracle.pt", "--data", data, "--other-data")


def test_output_never_overwrites_key_or_input(run):
    for out, message in (("paper.key", "is a watermark key"), ("data.npz", "also an input")):
        with pytest.raises(ValueError, match=message):
            run_script("train", "--data", run / "data.npz", "--out", run / out)


@pytest.mark.parametrize(("histories", "rows"), [(50, [50]), (128, [128]), (130, [65, 65]), (402, [101] * 4)])
def test_paper_profile_spreads_rows_evenly_over_steps(histories, rows):
    batches = TrainingBatchLoader(Sequences.from_lists([[1, 2, 3]] * histories), TrainingConfig(), 9, False)
    assert [len(examples.inputs.tokens) for examples in batches.iter_batches(torch.Generator())] == rows


def test_split_into_windows_overlaps_by_half():
    cut = split_into_windows(Sequences.from_lists([range(3), range(5), range(9)]), 4)
    assert [part.tolist() for part in cut.flatten().split(cut.lengths.tolist())] == [
        *([0, 1, 2], [1, 2, 3, 4]),
        *([5, 6, 7, 8], [3, 4, 5, 6], [1, 2, 3, 4]),
    ]


def test_paper_profile_has_published_hyperparameters():
    oracle, marked, gro = (
        profiles.get_paper_config({"name": "beauty"}, job, job != "oracle") for job in ("oracle", "watermark", "gro")
    )
    assert profiles.get_paper_config({"name": "beauty"}, "watermark", is_warm_start=False).epochs == 1000
    assert (oracle.epochs, marked.epochs, gro.batch_size, gro.gro_lambda) == (1000, 50, 16, 0.001)
    assert (marked.max_len, marked.dropout, marked.mask_probability, marked.learning_rate, marked.batch_size) == (
        50,
        0.5,
        0.6,
        1e-3,
        128,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data {run}/data.npz --num-generated-sequences 5", "--num-generated-sequences has no effect"),
        ("train --data {run}/data.npz --init {run}/oracle.pt --max-len 500", "--init keeps"),
        ("train --data {run}/data.npz --wdr 0.5", "--wdr has no effect"),
        ("train --data {run}/data.npz --model sasrec --mask-rate 0.5", "--mask-rate has no effect"),
        ("train --data {run}/data.npz --watermark {run}/paper.key --wdr 0.0001", "gives no copies"),
        ("attacks distill --victim {run}/oracle.pt --negatives 5", "--negatives has no effect"),
        (
            "attacks finetune --victim {run}/oracle.pt --real --data {run}/data.npz --max-len 5",
            "--max-len has no effect",
        ),
        ("data prepare synthetic --delimiter ;", "--delimiter has no effect"),
    ],
)
def test_script_raises_when_flag_has_no_effect(run, line, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_script(*line.format(run=run).split(), "--out", tmp_path / "out")


def test_train_accepts_largest_derived_seed(run, tmp_path):
    run_script(
        "train", "--data", run / "data.npz", "--epochs", 1, "--seed", f"1{'9' * 12}04", "--out", tmp_path / "m.pt"
    )
    assert run_evaluate(tmp_path / "m.pt", "--data", run / "data.npz")["utility"]["recall@100"] > 0.25


def test_resumed_progress_bar_starts_at_initial_count():
    with console.create_progress_bar("training", 100, initial=90) as bar:
        assert (bar.n, bar.initial) == (90, 90)


@pytest.mark.parametrize("mistake", ["self.table[10**9]", "int('x')", "F.cross_entropy(self.table, batch.tokens[0])"])
def test_error_in_user_model_prints_traceback(run, mistake, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import models, train\nfrom models import F\nfrom aowkit import console\n"
        f"def forward(self, batch): return {mistake}\n"
        "models.BERT4Rec.forward = forward\nconsole.run_main(train.main)"
    )
    flags = "--data", run / "data.npz", "--out", tmp_path / "m.pt"
    result = run_process(sys.executable, tmp_path / "mine.py", *flags, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 2 and 'mine.py", line 4, in forward' in result.stderr


@pytest.mark.parametrize(("name", "from_scratch"), [("ml-1m", True), ("beauty", False)])
def test_paper_profile_trains_from_scratch_only_on_ml_1m(run, name, from_scratch):
    data, oracle = replace(Dataset.load(run / "data.npz"), name=name), checkpoints.load(run / "oracle.pt")
    recipe = profiles.Recipe("paper", overrides={"epochs": 1})
    marked = train.train(data, recipe, oracle, watermark=["1", "2", "3"])
    assert (marked.model.config != oracle.model.config) == (train.train(data, recipe, oracle) is oracle) == from_scratch
