"""Models, metrics and models."""

import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import MODELS, create_random_service, run_process, run_script, run_script_process
from torch.testing import assert_close

import checkpoints
import evaluate
import models
from aowkit.nn.sequences import Sequences

every_model = pytest.mark.parametrize(
    ("model_name", "fast"), [(model_name, fast) for model_name in MODELS for fast in (False, True)]
)


def compute_scores(model, histories):
    return model.compute_scores(Sequences.from_lists(histories))


@every_model
def test_scores_are_independent_of_batch(model_name, fast):
    model, histories = create_random_service(model_name, fast), [[4], [1, 2, 3], list(range(40)), [9] * 11]
    alone = torch.cat([compute_scores(model, [history]) for history in histories])
    assert_close(compute_scores(model, histories), alone, atol=1e-4, rtol=1e-4)
    assert_close(alone[2:3], compute_scores(model, [list(range(40))[-model.model.max_history_length :]]))


@every_model
def test_scores_are_independent_of_padding(model_name, fast):
    model, histories = (
        create_random_service(model_name, fast, max_len=45),
        [list(range(length)) for length in (50, 43, 35, 33, 2)],
    )
    network = model.model
    rows = [torch.tensor([history[-network.max_history_length :]]) for history in histories]
    unpadded = [network(network.build_inference_batch(row, torch.tensor([row.shape[1]])))[:, 0] for row in rows]
    assert_close(compute_scores(model, histories), network.compute_logits(torch.cat(unpadded)), atol=1e-4, rtol=1e-4)


@every_model
def test_single_item_history_gives_finite_scores_and_gradients(model_name, fast):
    model = create_random_service(model_name, fast).model
    states = model(model.build_inference_batch(torch.tensor([[7, 0, 0]]), torch.tensor([1])))[:, 0]
    F.cross_entropy(model.compute_logits(states), torch.tensor([3])).backward()
    assert states.isfinite().all()
    assert all(weights.grad.to_dense().isfinite().all() for weights in model.parameters())


@every_model
def test_recommend_returns_only_catalog_items(model_name, fast):
    model = create_random_service(model_name, fast)
    everything, nothing = model.recommend([["3", "unknown"], ["unknown"]], 1000)
    assert sorted(everything) == sorted(model.items)
    assert nothing == []


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_metrics_equal_brute_force(exclude_seen):
    model = create_random_service(items=150)
    histories = [torch.randint(150, (1 + length % 20,)).tolist() for length in range(200)]
    targets, expected = torch.randint(150, (200,)), []
    for history, target in zip(histories, targets.tolist(), strict=True):
        row = compute_scores(model, [history])[0].tolist()
        allowed = [item for item in range(150) if not (exclude_seen and item in history)]
        expected.append(sum(row[item] >= row[target] for item in allowed) if target in allowed else math.inf)
    cases = Sequences.from_lists(
        [*history, target] for history, target in zip(histories, targets.tolist(), strict=True)
    )
    served = model.with_rule("exclude_seen") if exclude_seen else model
    for size in (7, 200):
        parts = [cases[at : at + size] for at in range(0, 200, size)]
        result = evaluate.compute_metrics(torch.cat([served.rank_last_items(part) for part in parts]))
        for k in (1, 5, 10, 20, 100):
            assert result[f"recall@{k}"] == pytest.approx(sum(rank <= k for rank in expected) / 200)
            assert result[f"ndcg@{k}"] == pytest.approx(sum(1 / math.log2(r + 1) for r in expected if r <= k) / 200)


@pytest.mark.parametrize("score", [0, math.nan])
def test_ties_and_nans_count_against_the_target(score):
    model = create_random_service()
    model.model.table.data.zero_()
    model.model.item_bias.data.fill_(score)
    assert model.rank_last_items(Sequences.from_lists([[1, 0]])).item() >= 50


def test_recommend_script_responds_to_query_file(run, tmp_path):
    (tmp_path / "q").write_text('\ufeff{"history": [31, "7"], "tag": 1}\r\n\n{"history": ["nope"]}\n')
    output = run_script("models", "recommend", "--model", run / "oracle.pt", "--queries", tmp_path / "q", "--top-k", 3)
    (expected,) = checkpoints.load(run / "oracle.pt").recommend([["31", "7"]], 3)
    assert list(map(json.loads, output.splitlines())) == [
        {"history": ["31", "7"], "tag": 1, "items": expected},
        {"history": ["nope"], "items": []},
    ]


def test_load_raises_when_checkpoint_is_damaged_or_foreign(run, tmp_path):
    whole, path = (run / "oracle.pt").read_bytes(), tmp_path / "bad.pt"
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (b"", whole[:middle], flipped, (run / "data.npz").read_bytes(), (run / "paper.key").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a checkpoint"):
            checkpoints.load(path)
    torch.save(torch.load(run / "oracle.pt") | {"version": 99}, path)
    with pytest.raises(ValueError, match="format 99"):
        checkpoints.load(path)
    torch.save({"weights": torch.zeros(1)}, path)
    result = run_script_process("evaluate", "--model", path, "--data", run / "data.npz")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("marked", ["paper.pt", "spread.pt", "grain.pt"])
def test_watermarked_checkpoint_holds_nothing_from_key(run, marked):
    oracle, marked = (torch.load(run / name, weights_only=True) for name in ("oracle.pt", marked))
    assert oracle.pop("weights").keys() == marked.pop("weights").keys()
    assert torch.equal(oracle.pop("counts"), marked.pop("counts"))
    assert {type(value) for value in marked.pop("provenance").values()} == {str, bool}
    assert oracle.pop("provenance") and oracle == marked


@pytest.mark.parametrize(
    "sizes", [{"max_len": 12000}, {"blocks": 10**6}, {"width": 10**5}, {"hidden": 10**8}, {"heads": 0}]
)
def test_load_raises_before_building_oversized_model(run, sizes, tmp_path, monkeypatch):
    record = torch.load(run / "oracle.pt")
    torch.save(record | {"architecture": record["architecture"] | sizes}, tmp_path / "bad.pt")
    monkeypatch.setitem(models.MODELS, "bert4rec", lambda *_: pytest.fail("it was built"))
    with pytest.raises(ValueError, match="damaged checkpoint"):
        checkpoints.load(tmp_path / "bad.pt")


@torch.no_grad()
def test_paper_bert4rec_equals_authors_network():
    """Written out for one history: a norm on the embeddings, post-norm blocks, and a GELU head."""
    service, history = create_random_service(fast=False), [4, 9, 2]
    model = service.model
    x = model.embedding_norm(model.table[[*history, 50]] + model.position_embedding[:4])
    for block in model.blocks:
        q, k, v = (layer(x).view(4, 2, 32).transpose(0, 1) for layer in (block.query, block.key, block.value))
        x = block.attention_norm(
            x + block.output_projection(((q @ k.mT / 32**0.5).softmax(2) @ v).transpose(0, 1).reshape(4, 64))
        )
        x = block.feed_forward_norm(x + block.feed_forward_out(F.gelu(block.feed_forward_in(x), approximate="tanh")))
    state = F.gelu(model.head[0](x[-1]), approximate="tanh")
    assert isinstance(model.embedding_norm, torch.nn.LayerNorm)
    assert_close(compute_scores(service, [history])[0], model.table[:50] @ state + model.item_bias)


def test_exclude_seen_flag_applies_to_recommend_and_evaluate(run, tmp_path):
    history = checkpoints.load(run / "oracle.pt").items[:390]
    (tmp_path / "q").write_text(json.dumps({"history": history}))
    assert (
        run_script_process("models", "recommend", "--model", run / "oracle.pt", "--queries", tmp_path / "q").returncode
        == 0
    )
    flags = "--model", run / "oracle.pt", "--exclude-seen"
    listed = json.loads(run_script("models", "recommend", *flags, "--queries", tmp_path / "q", "--top-k", 50))["items"]
    assert len(listed) == 10 and set(listed).isdisjoint(history)
    assert "were excluded" in run_script("evaluate", *flags, "--data", run / "data.npz")
    assert "were ranked too" in run_script("evaluate", *flags[:2], "--data", run / "data.npz")


@pytest.mark.parametrize("model_name", MODELS)
def test_exported_program_gives_same_lists(model_name, tmp_path):
    service = create_random_service(model_name).with_rule("popular", 1)
    checkpoints.save(service, tmp_path / "m.pt")
    run_script(
        "models", "export", "--model", tmp_path / "m.pt", "--exclude-seen", "--top-k", 20, "--out", tmp_path / "m.pt2"
    )
    rows = [[7], [-1, 3, -1, 4], list(range(40)), [-1]]
    code = f"""
import json, torch
extra = {{"items.json": ""}}
program, rows = torch.export.load("m.pt2", extra_files=extra).module(), {rows}
alone = [program(torch.tensor([row]))[0].tolist() for row in rows]
assert alone == program(torch.tensor([row + [-1] * (40 - len(row)) for row in rows])).tolist()
print(json.dumps([[json.loads(extra["items.json"])[item] for item in row if item >= 0] for row in alone]))
"""
    result = run_process(sys.executable, "-c", code, cwd=tmp_path)
    expected = service.with_rule("exclude_seen").recommend([list(map(str, row)) for row in rows], 20)
    assert json.loads(result.stdout or "0") == expected, result.stderr
    with pytest.raises(ValueError, match="is an exported program"):
        checkpoints.load(tmp_path / "m.pt2")
    assert expected[3][:2] == ["49", "48"] and len(expected[2]) == 10
