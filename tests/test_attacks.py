"""Each attack does what it says, and grain outlasts it."""

import pytest
import torch
from conftest import MODELS, create_random_service, run_script

import aow
import attacks
import checkpoints
import evaluate
import thief
from aowkit import api, synthetic
from aowkit.logs.dataset import Dataset
from aowkit.nn import query_detector, spectral_init
from aowkit.nn.sequences import Sequences, split_leave_one_out


def run_attack(run, tmp_path, line, victim="grain.pt"):
    run_script(
        "attacks" if line.startswith(("distill", "finetune")) else "thief",
        *line.format(run=run).split(),
        "--victim",
        run / victim,
        "--out",
        tmp_path / "attacked.pt",
    )
    return checkpoints.load(tmp_path / "attacked.pt")


def get_verdict(run, service, key="grain.key"):
    query_service = api.cache_responses(lambda histories: service.recommend(histories, 100), 100)
    return api.check_keys([aow.Key.load(run / key)], query_service)[0].verdict


def test_generate_sequences_follows_the_lists():
    def black_box(histories):
        return (histories.get_last_items()[:, None] + torch.arange(1, 101)) % 500

    sequences, lists = attacks.generate_sequences(black_box, 500, 20, 6)
    assert torch.equal(lists[:, :, 0].long(), (sequences[:, :-1] + 1) % 500)
    assert (lists == sequences[:, 1:, None]).any(2).all()


@pytest.mark.parametrize("flags", ["", "--queries random", "--queries real --data {run}/data.npz", "--model sasrec"])
def test_student_copies_victim_and_watermark(run, flags, tmp_path):
    student, data = run_attack(run, tmp_path, f"distill {flags}"), Dataset.load(run / "data.npz")
    victim = checkpoints.load(run / "grain.pt")
    assert student.model.config.model == ("sasrec" if "sasrec" in flags else "bert4rec")
    assert evaluate.utility(student, data)["recall@10"] > 0.7 * evaluate.utility(victim, data)["recall@10"]
    assert get_verdict(run, student) == "watermarked"


@pytest.mark.parametrize("items", [30, 600])  # fewer than the width, and more
def test_spectral_init_gives_colisted_items_similar_embeddings(items):
    student, group = create_random_service(items=items + 1).model, torch.arange(items) // 10
    unlisted = student.table[items].detach().clone()
    spectral_init.initialize_from_lists(
        student, Sequences.from_matrix(torch.arange(items)[:, None]), 10 * group[:, None] + torch.arange(10)
    )
    similarities = torch.cosine_similarity(student.table[:items, None], student.table[None, :items], dim=2)
    together = group[:, None] == group
    assert similarities[together].min() > 0.95 and similarities[~together].abs().max() < 0.1
    assert torch.equal(student.table[items], spectral_init.RANDOM_INIT_WEIGHT * unlisted)


def test_student_copies_victim_in_one_epoch_on_sparse_data(tmp_path, capsys, monkeypatch):
    data = synthetic.generate_dataset(user_count=700, item_count=600)
    data.save(tmp_path / "data.npz")
    run_script("train", "--data", tmp_path / "data.npz", "--epochs", 8, "--out", tmp_path / "oracle.pt")
    student, victim = run_attack(tmp_path, tmp_path, "distill", "oracle.pt"), checkpoints.load(tmp_path / "oracle.pt")
    assert "after epoch 1" in capsys.readouterr().err
    assert evaluate.utility(student, data)["recall@10"] > 0.85 * evaluate.utility(victim, data)["recall@10"] > 0.3

    def measure_short_run_recall():
        return evaluate.utility(
            run_attack(tmp_path, tmp_path, "distill --num-generated-sequences 60", "oracle.pt"), data
        )["recall@10"]

    recall_with_spectral_init = measure_short_run_recall()
    monkeypatch.setattr(spectral_init, "initialize_from_lists", lambda *_: None)
    assert recall_with_spectral_init > 1.1 * measure_short_run_recall()


@pytest.mark.parametrize(
    "line",
    [
        "finetune --oracle {run}/oracle.pt --data {run}/data.npz --ratio 0.01",
        "finetune --oracle {run}/oracle.pt --data {run}/data.npz --ratio 0.01 --profile paper --epochs 2",
        "finetune --real --data {run}/data.npz --ratio 0.2 --epochs 1",
        "average --other {run}/paper.pt",
        *("prune", "shuffle", "demote", "forget", "scan", "noise", "project", "remark", "popular"),
        "blend --other {run}/oracle.pt",
    ],
)
def test_attack_changes_lists_and_keeps_grain(run, line, tmp_path):
    attacked, victim = run_attack(run, tmp_path, line), checkpoints.load(run / "grain.pt")
    histories = [[item] for item in victim.items]
    assert attacked.recommend(histories, 10) != victim.recommend(histories, 10)
    assert get_verdict(run, attacked) == "watermarked"


@torch.no_grad()
def test_prune_shuffle_and_demote_match_their_definitions():
    histories = [[str(item)] for item in range(50)]
    before = create_random_service().recommend(histories, 20)
    assert (thief.prune_weights(create_random_service(), 0.25).model.table == 0).float().mean() == 0.25
    for old, new in zip(
        before, thief.shuffle_top_items(create_random_service(), 10).recommend(histories, 20), strict=True
    ):
        assert set(old[:10]) == set(new[:10]) and old[10:] == new[10:]
    served = thief.demote_cold_items(create_random_service(), 0.8).recommend(histories, 10)
    assert all(sorted(map(int, items)) == list(range(40, 50)) for items in served)


@torch.no_grad()
def test_forget_gives_coldest_items_their_mean_embedding():
    before, after = (
        create_random_service().model.table,
        thief.merge_cold_embeddings(create_random_service(), 0.2).model.table,
    )
    assert torch.equal(after[:10], before[:10].mean(0).expand(10, -1))  # item i has i interactions
    assert torch.equal(after[10:], before[10:])


@torch.no_grad()
def test_reflect_mirrors_coldest_items_through_neighbor_mean():
    before, after = (
        create_random_service().model.table[:-1],
        thief.reflect_cold_embeddings(create_random_service(), 0.2).model.table[:-1],
    )
    centred = before - before.mean(0)
    for item in range(10):
        nearest = torch.cosine_similarity(centred, centred[item]).argsort(descending=True)[1:21]
        torch.testing.assert_close((before[item] + after[item]) / 2, before[nearest].mean(0))
    assert torch.equal(after[10:], before[10:])


@torch.no_grad()
def test_project_lowers_embedding_rank():
    assert (
        torch.linalg.matrix_rank(
            thief.project_embeddings(create_random_service(items=200), 0.75).model.table[:-1], 1e-4
        )
        == 16
    )


@torch.no_grad()
def test_rerank_blend_and_popular_match_their_definitions(tmp_path):
    victim, attacker_model, histories = (
        create_random_service(),
        create_random_service("sasrec"),
        [["3"], ["4", "5", "6"]],
    )
    checkpoints.save(thief.rerank_candidates(victim, attacker_model, 8), tmp_path / "attacked.pt")
    lists = (
        service.recommend(histories, 50)
        for service in (checkpoints.load(tmp_path / "attacked.pt"), victim, attacker_model)
    )
    for served, stolen, honest in zip(*lists, strict=True):
        assert served == [item for item in stolen if item in honest[:8]] + honest[8:]
    encoded = victim.encode_histories(histories)
    blended = thief.blend_scores(victim, attacker_model, 2).compute_scores(encoded)
    torch.testing.assert_close(blended, victim.compute_scores(encoded) + 2 * attacker_model.compute_scores(encoded))
    assert thief.serve_popular_items(victim, 3).recommend(histories, 3) == [
        ["49", "48", "47"],
        victim.recommend(histories, 3)[1],
    ]


def test_shuffle_is_independent_of_batch():
    attacked, histories = thief.shuffle_top_items(create_random_service(), 10), [[str(item)] for item in range(50)]
    together = attacked.recommend(histories, 10)
    assert together == [attacked.recommend([history], 10)[0] for history in histories]
    best = [items[0] for items in create_random_service().recommend(histories, 1)]
    assert len({items.index(item) for items, item in zip(together, best, strict=True)}) >= 8


def test_rerank_keeps_grain(run, tmp_path):
    attacker_model = run_attack(run, tmp_path, "honest --data {run}/data.npz --ratio 0.5")
    assert get_verdict(run, attacker_model) == get_verdict(run, attacker_model, "spread.key") == "not-detected"
    (tmp_path / "attacked.pt").rename(tmp_path / "own.pt")
    assert (
        get_verdict(run, run_attack(run, tmp_path, f"rerank --other {tmp_path}/own.pt"), "grain.key") == "watermarked"
    )


def test_scan_removes_single_watermark_pair(run, tmp_path):
    key = tmp_path / "pair.key"
    run_script(
        "aow", "generate", "--oracle", run / "oracle.pt", "--length", 2, "--start", "pop", "--seed", 0, "--out", key
    )
    flags = "--data", run / "data.npz", "--init", run / "oracle.pt", "--watermark", key
    run_script("train", *flags, "--out", tmp_path / "pair.pt")
    key = aow.Key.load(key)
    assert evaluate.validity(checkpoints.load(tmp_path / "pair.pt"), key)["recall@1"] == 1
    assert evaluate.validity(run_attack(run, tmp_path, "scan", tmp_path / "pair.pt"), key)["recall@100"] == 0


@pytest.mark.parametrize(("victim", "student"), [MODELS, MODELS[::-1]])
def test_student_of_other_architecture_uses_profile_config(victim, student, tmp_path):
    checkpoints.save(create_random_service(victim, fast=False), tmp_path / "victim.pt")
    attacked = run_attack(
        tmp_path,
        tmp_path,
        f"distill --model {student} --epochs 1 --num-generated-sequences 5 --generated-length 5",
        "victim.pt",
    )
    assert attacked.model.config == create_random_service(student, fast=False).model.config


def test_independent_model_accepts_max_len(run, tmp_path):
    assert run_attack(run, tmp_path, "honest --data {run}/data.npz --epochs 1 --max-len 8").model.config.max_len == 8


def test_student_copies_spread_watermark(run, tmp_path):
    assert get_verdict(run, run_attack(run, tmp_path, "distill", "spread.pt"), "spread.key") == "watermarked"


def compute_diverted_fraction(attacked, histories):
    other = attacked.rules[-1].other
    return (attacked.compute_top_k(histories, 10) == other.compute_top_k(histories, 10)).all(1).float().mean()


def test_detector_diverts_more_queries_than_users_and_grain_is_still_detected(run, tmp_path):
    attacked = run_attack(run, tmp_path, "spot --other {run}/spread.pt --data {run}/data.npz --ratio 0.5 --divert 0.3")
    users = split_leave_one_out(Sequences.from_dataset(Dataset.load(run / "data.npz"))).training
    queries = attacked.encode_histories(aow.queries([aow.Key.load(run / "grain.key")], max_queries=1000))
    assert compute_diverted_fraction(attacked, users) == pytest.approx(0.3, abs=0.15)
    assert compute_diverted_fraction(attacked, queries) > 0.6 and get_verdict(run, attacked) == "watermarked"


@torch.no_grad()
def test_heuristic_flags_sequences_of_top_ranked_items(monkeypatch):
    monkeypatch.setattr(query_detector, "MAX_PLAUSIBLE_RANK", 20)
    victim = create_random_service(items=200).with_rule("exclude_seen")
    sequence = ["7"]
    for _ in range(3):
        sequence += victim.recommend([sequence], 3)[0]
    worst = victim.recommend([sequence[:7]], 200)[0][-1]
    histories = [
        sequence,
        victim.recommend([["7"]], 9)[0] + sequence,
        sequence[1:],
        [*sequence[:-1], worst],
        sequence * 5,
    ]
    assert query_detector.flag_by_heuristic(victim, victim.encode_histories(histories)).tolist() == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_route_sends_given_fraction_of_traffic_to_victim(run, tmp_path):
    attacked = run_attack(run, tmp_path, "route --other {run}/spread.pt --ratio 0.2")
    users = Sequences.from_dataset(Dataset.load(run / "data.npz"))
    assert compute_diverted_fraction(attacked, users) == pytest.approx(0.8, abs=0.05)
