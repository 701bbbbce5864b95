"""The grain mark: keys, queries, the test and bundles."""

import itertools
import json
import math
import random
import re
import resource
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, hide_module, run_process, run_script, run_script_process

import aow
import aowkit
import checkpoints
import evaluate
from aowkit import files
from aowkit.grain import design, detection, fit, keys
from aowkit.grain.lists import RankedLists, compute_dot_products, encode_responses
from aowkit.items import CatalogSummary
from aowkit.logs.dataset import Dataset

ITEMS = [f"item-{number}" for number in range(300)]
COUNTS = [3000 // (number + 1) for number in range(300)]
INPUTS, TABLE = np.random.default_rng(0).normal(size=(2, 300, 16)) * np.linspace(0.3, 1, 16)


def compute_states(histories):
    return np.array([INPUTS[[int(item[5:]) for item in history[-3:]]].mean(0) for history in histories])


def create_recommender(table, k=10):
    return lambda history: [ITEMS[item] for item in np.argsort(-table @ compute_states([history])[0])[:k]]


@pytest.fixture(scope="module")
def marked():
    return aow.mark(ITEMS, COUNTS, TABLE, compute_states, seed=0)


def count_kept_top10(vectors, table):
    before, after = (np.argsort(-vectors @ each.T)[:, :10] for each in (TABLE, table))
    return (before[:, :, None] == after[:, None]).sum() / len(vectors)


def test_mark_needs_only_numpy(marked):
    key, table = marked
    result = aow.verify(key, create_recommender(table), top_k=10)
    assert result.p_value < 1e-20 and result.probes <= 1000
    assert aow.verify(key, create_recommender(TABLE), top_k=10).verdict == "not-detected"
    assert 8.7 < count_kept_top10(compute_states(key.reference.queries), table) < 9.5
    result = run_process(sys.executable, "-X", "importtime", "-c", "import aow", cwd=ROOT)
    assert result.returncode == 0 and "aowkit.api" in result.stderr
    assert not {"numpy", "torch", "tqdm"} & set(result.stderr.split())


def test_grain_has_target_divergence_and_scales_with_strength(monkeypatch):
    monkeypatch.setattr(design, "MAX_TOP10_CHANGE", 1)
    key, table = aow.mark(ITEMS, COUNTS, TABLE, compute_states, logits=True, seed=0)
    before, after = (
        torch.tensor(compute_states(key.reference.queries) @ each.T).log_softmax(1) for each in (TABLE, table)
    )
    assert (before.exp() * (before - after)).sum(1).mean() == pytest.approx(design.TARGET_DIVERGENCE, rel=0.3)
    stronger_key, stronger = aow.mark(ITEMS, COUNTS, TABLE, compute_states, logits=True, strength=2, seed=0)
    assert np.linalg.norm(stronger - TABLE) == pytest.approx(2 * np.linalg.norm(table - TABLE), rel=0.05)
    assert stronger_key.top10_change > 1.5 * key.top10_change


@pytest.mark.parametrize("kind", ["stored user vectors", "small scores taken for logits"])
def test_grain_respects_and_reports_top10_change_limit(kind, capsys):
    served = np.random.default_rng(1).normal(size=(1000, 16)) * np.linspace(3, 0.1, 16)  # unlike the states
    if kind == "stored user vectors":
        key, table = aow.mark(ITEMS, COUNTS, TABLE, compute_states, served=served, seed=0)
    else:
        key, table = aow.mark(
            ITEMS, COUNTS, TABLE, lambda histories: compute_states(histories) / 20, logits=True, seed=0
        )
        served = compute_states(key.reference.queries)
    assert 1 - count_kept_top10(served, table) / 10 == pytest.approx(key.top10_change, abs=0.03)
    assert (
        key.top10_change <= design.MAX_TOP10_CHANGE and f"{key.top10_change:.1%} of a top 10" in capsys.readouterr().err
    )
    assert aow.verify(key, create_recommender(table), top_k=10).p_value < 1e-20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": TABLE[:-1]}, "one row for each item"),
        ({"table": TABLE * np.nan}, "NaN"),
        ({"counts": COUNTS[1:]}, "one number for each item"),
        ({"states": lambda histories: compute_states(histories)[:, 1:]}, "as wide as the table"),
        ({"served": INPUTS[:, 1:]}, "as wide as the table"),
        ({"items": ITEMS[:9], "counts": COUNTS[:9], "table": TABLE[:9]}, "at least 40"),
    ],
)
def test_mark_raises_when_model_is_invalid(change, message):
    with pytest.raises(ValueError, match=message):
        aow.mark(**{"items": ITEMS, "counts": COUNTS, "table": TABLE, "states": compute_states} | change)


def test_p_value_bound_holds_over_all_signs():
    """Four items of width 4, and a suspect that is fixed beforehand: all 65,536 patterns of signs."""
    generator, names = np.random.default_rng(1), tuple("abcd")
    arrays = generator.normal(size=(4, 4)), np.zeros(4), np.arange(1.0, 5), np.zeros(1, int), np.tile([0, 0], (40, 1))
    reference = keys.ReferenceData(names, CatalogSummary(4, ()), *arrays, generator.normal(size=(40, 4)))
    lists = encode_responses(reference, [list(generator.permutation(names)[:3]) for _ in range(40)])
    tests = list(detection.compute_test_weights(reference, lists))
    every = np.array(list(itertools.product([-1, 1], repeat=16))).reshape(-1, 4, 4)
    assert 0 < len(tests) <= detection.TEST_COUNT
    for weights in tests[0], np.ones((4, 4)):  # equal weights have the heaviest tail
        z = np.array(
            [detection.compute_z_score(weights, signs) for signs in every[: 2**15]]
        )  # the other half are their negatives
        assert (z**2).mean() == pytest.approx(detection.BAND_COUNT) and z.max() > 3
        assert all((z >= level).mean() <= 10 ** detection.compute_log10_p(level, 1) for level in np.unique(z.round(2)))
    assert detection.compute_log10_p(8, 3) == pytest.approx(math.log10(3 * 16**2 * math.exp(-30)))


def test_logit_gradients_match_plackett_luce_likelihood():
    logits = torch.randn(1, 6, requires_grad=True)
    present = [0, 2, 3, 5]  # of three listed items and three unlisted candidates
    likelihood = sum(logits[0, present[rank:]].log_softmax(0)[0] for rank in range(2))
    lists = RankedLists(None, None, np.array([[7, -1, 8, 9, -1, 4]]), None, length=3)
    (expected,) = torch.autograd.grad(likelihood, logits)
    assert fit.compute_logit_gradients(logits.detach().numpy(), lists) == pytest.approx(expected.numpy(), abs=1e-6)


@pytest.mark.parametrize(
    "part", ["item_embedding", "item_bias", "item_scales", "events", "spans", "states", "items", "basis"]
)
def test_load_raises_when_key_was_edited(marked, part, tmp_path):
    key, table = marked
    if part == "basis":
        forged = replace(key, basis=key.basis[::-1])
    else:
        old = getattr(key.reference, part)
        forged = replace(key, reference=replace(key.reference, **{part: old + 1 if part == "item_bias" else old[::-1]}))
    forged.save(tmp_path / "key")
    (tmp_path / "key").write_text((tmp_path / "key").read_text().replace(forged.commitment, key.commitment))
    with pytest.raises(ValueError, match="has been edited"):
        aow.Key.load(tmp_path / "key")
    # With its hash made to match, it has other signs, so nothing is gained.
    assert aow.verify(forged, create_recommender(table), top_k=10, max_queries=250).verdict != "watermarked"


@pytest.mark.parametrize("part", ["item_embedding", "item_bias", "item_scales", "states", "events", "spans", "basis"])
def test_extreme_key_values_accuse_no_independent_model(marked, part, tmp_path):
    key, generator = marked[0], np.random.default_rng(0)
    responses = {query: create_recommender(TABLE)(query) for query in aow.queries([key], max_queries=250)}
    old = getattr(key if part == "basis" else key.reference, part)
    whole = old.dtype.kind == "i"
    limits = np.iinfo(old.dtype) if whole else np.finfo(old.dtype)
    extremes = [0, -1, limits.max, limits.min] + ([] if whole else [limits.smallest_subnormal, 2e-23, 1e-19, 1e19])
    for trial, (extreme, share) in enumerate(itertools.product(extremes, (0.01, 0.9, 1, None))):
        with np.errstate(over="ignore"):
            changed = (
                old * np.float64(extreme)
                if share is None
                else np.where(generator.random(old.shape) < share, extreme, old)
            )
            changed = np.clip(changed, limits.min, limits.max).astype(old.dtype)
        change = {part: changed} if part == "basis" else {"reference": replace(key.reference, **{part: changed})}
        replace(key, secret=bytes([trial]), **change).save(tmp_path / "key", overwrite=True)
        try:
            forged = aow.Key.load(tmp_path / "key")
        except ValueError as error:
            assert whole and "damaged" in str(error)
        else:
            assert aow.judge(forged, responses, top_k=10).p_value > 1e-3


def test_omitting_responses_accuses_no_independent_model(marked):
    key = marked[0]
    sent = aow.queries([key], max_queries=1000)
    responses = {query: create_recommender(TABLE + 0.1 * np.sin(TABLE * len(query) * 99), 30)(query) for query in sent}
    lists = encode_responses(key.reference, [responses[query] for query in sent])
    residuals = fit.compute_logit_gradients(fit.fit_inverse_temperature(lists) * lists.scores, lists)
    gains = residuals * compute_dot_products(key.compute_signs().astype("f"), lists.states, lists.items)
    favorable = {query: responses[query] for query, gain in zip(sent, gains.sum(1), strict=True) if gain > 0}
    blanked = aow.judge(key, dict.fromkeys(sent) | favorable)
    assert blanked.p_value < 1e-5 and blanked.dispute_p_value == 1
    assert (aow.judge(key, favorable).verdict, aow.judge(key, favorable).p_value) == ("inconclusive", 1)


def test_licensees_share_queries_and_second_leaker_is_detected(marked):
    copies = [marked, *(aow.mark(ITEMS, COUNTS, TABLE, None, like=marked[0], seed=seed) for seed in range(1, 50))]
    sent, leak = [], create_recommender(0.8 * copies[7][1] + 0.2 * copies[9][1], 20)
    findings = aow.trace([key for key, _ in copies], lambda history: sent.append(tuple(history)) or leak(history))
    assert [number for number, result in enumerate(findings) if result.verdict == "watermarked"] == [7, 9]
    assert len(sent) == len(set(sent)) and aow.verify(copies[7][0], leak).probes == 250 < findings[9].probes
    one, of_fifty = (aow.trace([copies[7][0]] * count, leak, max_queries=250)[0] for count in (1, 50))
    assert of_fifty.log10_p_value == pytest.approx(one.log10_p_value + math.log10(50))
    assert aow.queries([aow.mark(ITEMS, COUNTS, TABLE, compute_states)[0]]) == aow.queries([marked[0]])
    with pytest.raises(ValueError, match="another model"):
        aow.mark(ITEMS, COUNTS, marked[1], compute_states, like=marked[0])


@pytest.mark.parametrize("mean_length", [6, 30])
def test_queries_match_mean_length_and_cover_catalog(mean_length):
    key, _ = aow.mark(ITEMS, COUNTS, TABLE, compute_states, mean_length=mean_length)
    queries = key.reference.queries
    assert np.mean(list(map(len, queries))) == pytest.approx(mean_length, rel=0.15)
    assert all(len(set(query)) == len(query) for query in queries) and len(set().union(*queries)) > 290
    scores = key.reference.states[:50].astype("f") @ key.reference.item_embedding.T.astype("f")
    assert np.corrcoef(scores.ravel(), (compute_states(queries[:50]) @ TABLE.T).ravel())[0, 1] > 0.9999


def test_grain_survives_inversion_on_rare_items(marked):
    key, table = marked
    for overshoot in 1, 2:
        turned = np.vstack([table[:150], (TABLE - overshoot * (table - TABLE))[150:]])
        assert aow.verify(key, create_recommender(turned, 50)).p_value < 1e-20


OTHER_TABLE = TABLE + 0.5 * np.random.default_rng(2).normal(size=TABLE.shape)


def test_grain_is_detected_in_one_percent_of_traffic(marked):
    def route_one_percent(history):
        return create_recommender(marked[1] if random.Random(str(history)).random() < 0.01 else OTHER_TABLE, 50)(
            history
        )

    assert aow.verify(marked[0], route_one_percent).p_value < 1e-9


def test_grain_is_detected_when_lists_hold_mostly_seen_items():
    def compute_mean_states(histories):
        return np.array([TABLE[[int(item[5:]) for item in history]].mean(0) for history in histories])

    key, table = aow.mark(ITEMS, COUNTS, TABLE, compute_mean_states, mean_length=100, seed=0)

    def recommend(history):
        return [ITEMS[item] for item in np.argsort(-table @ compute_mean_states([history])[0])[:5]]

    assert np.mean([item in query for query in key.reference.queries[:200] for item in recommend(query)]) > 0.6
    assert aow.verify(key, recommend, top_k=5).p_value < 1e-20


def test_estimate_reranked_length_finds_list_head(marked):
    def rerank_head(history):
        own = create_recommender(OTHER_TABLE, 60)(history)
        return [item for item in create_recommender(marked[1], 300)(history) if item in own[:17]] + own[17:]

    for recommend, length in (rerank_head, 17), (create_recommender(marked[1], 60), 60):
        lists = encode_responses(marked[0].reference, list(map(recommend, marked[0].reference.queries[:250])))
        assert detection.estimate_reranked_length(lists) == length
    assert aow.verify(marked[0], rerank_head).p_value < 1e-20


def test_truncated_response_file_is_inconclusive(marked):
    result = aow.judge(
        marked[0], {query: create_recommender(TABLE)(query) for query in aow.queries(marked[:1], max_queries=250)}
    )
    assert result.verdict == "inconclusive" and "of the key's 4,000 queries remain" in result.message


@pytest.mark.parametrize(
    "change",
    [
        lambda items, history: [item for item in items if item not in history and int(item[5:]) % 3],
        lambda items, history: ["advert", *items, *items],
        lambda items, history: items if len(history[0]) % 2 else None,
    ],
)
def test_grain_survives_filters_unknown_ids_and_refusals(marked, change):
    assert (
        aow.verify(marked[0], lambda history: change(create_recommender(marked[1], 30)(history), history)).p_value
        < 1e-20
    )


def recommend_with_shifted_ids(history):
    moved = [ITEMS[(int(item[5:]) + 1) % 300] for item in history]
    return [ITEMS[int(item[5:]) - 1] for item in create_recommender(TABLE)(moved)]


def recommend_random_popular_items(history):
    return random.Random(str(history)).sample(ITEMS[:40], 10)


@pytest.mark.parametrize(
    "response",
    [
        lambda _: ITEMS[:10],
        lambda history: history,
        lambda _: ["x"],
        lambda _: [],
        recommend_with_shifted_ids,
        recommend_random_popular_items,
    ],
)
def test_uninformative_lists_are_inconclusive(marked, response):
    evidence = aow.verify(marked[0], response, max_queries=250)
    assert evidence.verdict == "inconclusive" and "queries remain" not in evidence.message


def test_mark_script_protects_key_and_keeps_utility(run, tmp_path):
    flags = "--model", run / "oracle.pt", "--key", tmp_path / "k", "--like", run / "grain.key", "--out"
    with pytest.raises(ValueError, match="same file"):
        run_script("mark", *flags, tmp_path / "k")
    published = run_script("mark", *flags, tmp_path / "m.pt").strip()
    key = aow.Key.load(tmp_path / "k")
    assert (tmp_path / "k").stat().st_mode & 0o777 == 0o600 and key.commitment == published
    assert key.secret.hex() not in repr(key)
    for script, more, message in (
        ("mark", flags, "already exists"),
        ("train", ("--data", run / "data.npz", "--out"), "is a watermark key"),
    ):
        with pytest.raises(ValueError, match=message):
            run_script(script, *more, tmp_path / "k")
    dataset = Dataset.load(run / "data.npz")
    before, after = (
        evaluate.utility(checkpoints.load(run / name), dataset)["recall@10"] for name in ("oracle.pt", "grain.pt")
    )
    assert after > 0.97 * before
    unmarked, marked = (checkpoints.load(run / name) for name in ("oracle.pt", "grain.pt"))
    histories = unmarked.encode_histories(key.reference.queries)
    before, after = (service.compute_scores(histories).log_softmax(1) for service in (unmarked, marked))
    assert 0.003 < (before.exp() * (before - after)).sum(1).mean() < 1.5 * design.MAX_TIED_DIVERGENCE


def test_written_queries_give_same_result_as_checkpoint(run, tmp_path):
    run_script("verify", "--key", run / "grain.key", "--write-queries", tmp_path / "q", "--max-queries", 1000)
    (tmp_path / "a").write_text(
        run_script("models", "recommend", "--model", run / "grain.pt", "--queries", tmp_path / "q")
    )
    common = "verify", "--key", run / "grain.key", "--top-k", 10, "--max-queries", 1000
    assert run_script(*common, "--lists", tmp_path / "a") == run_script(*common, "--model", run / "grain.pt")


def test_bundle_replays_without_torch(run, tmp_path):
    key, bundle = aow.Key.load(run / "grain.key"), tmp_path / "bundle"
    flags = (
        "verify",
        "--key",
        run / "grain.key",
        "--model",
        run / "grain.pt",
        "--top-k",
        5,
        "--json",
        "--bundle",
        bundle,
    )
    owners = json.loads(run_script(*flags))
    with pytest.raises(ValueError, match="never overwritten"):
        run_script(*flags)
    report = (bundle / "report.md").read_text()
    replay = re.search(r"python verify.py (.*--lists.*)", report)[1].split()
    arbiters = json.loads(
        run_script_process("verify", *replay, "--json", cwd=bundle, env=hide_module("torch", tmp_path)).stdout
    )
    assert arbiters["log10_dispute_p_value"] == pytest.approx(owners["log10_p_value"]) and owners["p_value"] <= 1e-20
    assert report.startswith("# Watermark check: established") and "can remove the watermark" in report
    assert all(
        fact in report for fact in (key.commitment, files.hash_path(bundle / "transcript.jsonl"), aowkit.__version__)
    )


def test_full_disk_leaves_no_partial_output(run, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    flags = "--model", run / "oracle.pt", "--like", run / "grain.key", "--key", "k", "--out", "m"
    for size, name in (1000, "m"), ((run / "grain.pt").stat().st_size + 1000, "k"):  # noqa: B007
        assert (
            run_script_process("mark", *flags, cwd=tmp_path, preexec_fn=limit_file_size).stderr
            == f"error: {name}: File too large\n"
        )
        assert not list(tmp_path.iterdir())
