"""Keys and the evidence test, through `import aow`."""

import itertools
import json
import math
import os
import random
import re
import statistics
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT, run_script
from scipy.stats import chisquare

import aow
from aowkit import probe_detection, probes
from aowkit.items import ItemIndex, normalize_response
from aowkit.keystore import MAX_KEY_BYTES

COUNTS = {str(item): 5000 // (item + 1) + 1 for item in range(1500)}
ITEMS = list(COUNTS)


def rank_items(history):
    shift = 37 * int(history[-1]) % len(ITEMS)
    return ITEMS[shift:] + ITEMS[:shift]


def generate_key(scheme="paper", seed=0, **options):
    return aow.generate(rank_items, COUNTS, scheme, seed=seed, **options)


def get_perfect_responses(key):
    return {probe.history: [probe.target] for probe in key.probes}


def draw_steps(secret, histories, candidates_for, picks):
    draws = probes.Draws(secret, picks)
    for _ in picks:
        histories = list(map(tuple, draws.extend(histories, candidates_for(histories))))
    return draws.steps


def create_watermarked_service(key):
    """Lists a probe's target first whenever a history ends with the probe's own."""

    def recommend(history):
        targets = [probe.target for probe in key.probes if tuple(history[-len(probe.history) :]) == probe.history]
        return (targets + rank_items(history))[:10]

    return recommend


def test_create_watermark_data_follows_section_4_3():
    copies, truncations = aow.create_watermark_data([7, 8, 9], 6040, 0.1)
    assert copies == [[7, 8, 9]] * 604
    assert truncations == [[7, 8], [7, 8, 9]]


def test_generate_follows_section_3_4():
    key = generate_key(length=6, start="pop", bottom_m=30)
    sequence = (*key.probes[-1].history, key.probes[-1].target)
    assert sequence[0] == "0" and len(set(sequence)) == 6
    for step, probe in enumerate(key.probes, 1):
        assert (probe.history, probe.target) == (sequence[:step], sequence[step])
        assert list(probe.candidates) == [item for item in rank_items(probe.history) if item not in probe.history][-30:]
    assert generate_key().probes[0].history == ("1250",)  # the first of the equally cold items
    assert generate_key(start=77, top_m=3).probes[0].candidates == tuple(rank_items(["77"])[:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bottom_m": 1400}, "support M up to 1396"),
        ({"length": 1}, "at least 2"),
        ({"start": "nope"}, "not in the catalog"),
        ({"picks": ["nope"]}, "pick one of"),
        ({"scheme": "spread", "length": 9}, "sets its own"),
    ],
)
def test_generate_raises_when_options_are_invalid(options, message):
    with pytest.raises(ValueError, match=message):
        generate_key(**options)


def test_generate_raises_when_ranking_is_partial():
    with pytest.raises(ValueError, match="must rank all"):
        aow.generate(lambda history: ITEMS[:200], COUNTS)


def test_secret_is_random_unless_seeded_and_draws_are_uniform():
    assert generate_key(seed=None).secret != generate_key(seed=None).secret
    assert generate_key("spread") == generate_key("spread")
    targets = Counter(generate_key(seed=seed, length=2, bottom_m=5).probes[0].target for seed in range(300))
    assert len(targets) == 5 and chisquare(list(targets.values())).pvalue > 0.001


def test_key_file_is_private_and_overwritten_only_with_force(run, tmp_path):
    path = tmp_path / "k"
    flags = "generate", "--oracle", run / "oracle.pt", "--out", path
    published = run_script("aow", *flags).strip()
    key = aow.Key.load(path)
    assert path.stat().st_mode & 0o777 == 0o600 and key.commitment == published
    assert key.secret.hex() not in repr(key) and key.probes[0].target not in repr(key).split()
    with pytest.raises(ValueError, match="already exists"):
        run_script("aow", *flags)
    with pytest.raises(FileExistsError):
        generate_key().save(path)
    assert aow.Key.load(path) == key and list(tmp_path.iterdir()) == [path]
    assert run_script("aow", *flags, "--force").strip() != published


@pytest.mark.parametrize(("sequences", "steps"), [(1, 3), (2, 2), (3, 1)])
def test_e_value_averages_one_over_all_draws(sequences, steps, monkeypatch):
    """Candidates and responses depend on earlier targets, and the suspect favours, omits and repeats candidates."""

    def get_candidates(histories):
        return [tuple(f"{history[-1]}.{n}" for n in range(3)) for history in histories]

    def get_suspect_response(history):
        generator = random.Random(str(history))
        return ["other", *generator.choices([*get_candidates([history])[0], "a"], k=generator.randrange(1, 6))]

    values = []
    for outcome in itertools.product(range(3), repeat=sequences * steps):
        draws = iter(outcome)
        monkeypatch.setattr(probes, "draw_index", lambda *_, draws=draws: next(draws))
        grown = draw_steps(b"", [(str(sequence),) for sequence in range(sequences)], get_candidates, [None] * steps)
        e_values = [
            probe_detection.compute_e_value(probe, normalize_response(get_suspect_response(probe.history), 100))
            for step in grown
            for probe in step
        ]
        values.append(math.exp(probe_detection.combine_e_values(e_values)))
    assert max(values) > 1.2
    assert statistics.fmean(values) == pytest.approx(1, abs=1e-12)


def test_compute_e_value_matches_worked_example():
    probe = aow.Probe(("h",), ("a", "b", "c", "d"), "b")
    assert probe_detection.compute_e_value(probe, ["a", "x", "b"]) == pytest.approx(4 * (1 / 3) / (1 + 1 / 3))
    assert (
        probe_detection.compute_e_value(probe, ["a"]),
        probe_detection.compute_e_value(probe, ["x"]),
        probe_detection.compute_e_value(probe, []),
    ) == (0, 1, 0)
    assert normalize_response([7, "7", 7.0, np.int64(8), "007", "cut"], 5) == ["7", "8", "007"]


def test_draw_depends_on_all_earlier_inputs():
    options = tuple(map(str, range(1000)))

    def get_first_target(secret=b"s", starts=(("a",), ("b",)), other=options, picks=(None, None)):
        fixed = iter([[options, *[other] * (len(starts) - 1)], [("x",)] * len(starts)])
        return draw_steps(secret, starts, lambda _: next(fixed), picks)[0][0].target

    changes = [
        {"secret": b"t"},
        {"starts": (("a",), ("c",))},
        {"starts": (("a",), ("b",), ("c",))},
        {"other": options[::-1]},
        {"picks": (None,)},
        {"picks": (None, ["x", "x"])},
    ]
    assert len({get_first_target(), *(get_first_target(**change) for change in changes)}) == 7


@pytest.mark.parametrize("candidates", [("a", "a", "b"), ("h", "b"), ()])
def test_extend_raises_when_candidates_repeat_or_overlap_history(candidates):
    with pytest.raises(ValueError, match="distinct and outside"):
        draw_steps(b"", [("h",)], lambda _: [candidates], [None])


def test_load_raises_when_target_is_forged(tmp_path):
    key = generate_key("spread")
    first, *rest = key.steps[0]
    other = next(item for item in first.candidates if item != first.target)
    forged = replace(key, steps=((replace(first, target=other), *rest),))
    forged.save(tmp_path / "k")
    for use in (lambda: aow.Key.load(tmp_path / "k"), lambda: aow.judge(forged, {})):
        with pytest.raises(ValueError, match="has been edited"):
            use()


def test_corrupted_key_raises_or_loads_unchanged(tmp_path):
    key, path, generator = generate_key(length=3, bottom_m=4), tmp_path / "k", random.Random(0)
    key.save(path)
    whole = path.read_bytes()

    def mutate_value(value):
        if isinstance(value, dict | list) and value and generator.random() < 0.8:
            at = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value[at] = mutate_value(value[at])
            return value
        return generator.choice([None, 0, -1, 1e400, True, "", "x", [], {}, [[]], ["x"], [{}]])

    for _ in range(500):
        at = generator.randrange(len(whole))
        edits = [
            whole[:at],
            whole[:at] + generator.randbytes(1) + whole[at + 1 :],
            json.dumps(mutate_value(json.loads(whole))).encode(),
        ]
        path.write_bytes(generator.choice(edits))
        try:
            assert aow.Key.load(path) == key
        except ValueError as error:
            assert str(path) in str(error) and key.secret.hex() not in str(error)
    path.write_bytes(b"[" * 10**5)
    with pytest.raises(ValueError, match="not a key"):
        aow.Key.load(path)
    os.truncate(path, MAX_KEY_BYTES + 1)
    with pytest.raises(ValueError, match="limit"):
        aow.Key.load(path)


def test_picked_steps_add_no_evidence():
    pick = generate_key().probes[0].candidates[0]
    key, shorter = generate_key(picks=[pick]), generate_key(length=4)
    assert key.probes[0].target == pick
    assert (
        aow.judge(key, get_perfect_responses(key)).p_value == aow.judge(shorter, get_perfect_responses(shorter)).p_value
    )
    key = generate_key(length=2, picks=[pick])
    assert aow.judge(key, get_perfect_responses(key)).p_value == 1


def test_verdict_depends_on_key_length_and_responses():
    key, spread = generate_key(), generate_key("spread")
    assert [aow.judge(k := generate_key(length=n), get_perfect_responses(k)).verdict for n in (2, 3, 4)] == [
        *["inconclusive"] * 2,
        "watermarked",
    ]
    assert aow.verify(key, lambda history: rank_items(history)[:100]).verdict == "not-detected"
    assert aow.verify(key, lambda history: None).verdict == "inconclusive"
    assert aow.judge(spread, {probe.history: ["x"] for probe in spread.probes[:20]}).verdict == "inconclusive"
    assert aow.judge(spread, dict(list(get_perfect_responses(spread).items())[:20])).verdict == "watermarked"


def test_missing_response_counts_as_miss():
    key = generate_key(length=8)
    last = key.probes[-1].history
    missing, skipped = (
        aow.judge(key, get_perfect_responses(key) | {last: response}) for response in ([], ["no candidate"])
    )
    assert missing.p_value > 2 * skipped.p_value


def test_dispute_p_value_is_best_step_times_step_count():
    key, spread = generate_key(), generate_key("spread")
    assert aow.judge(key, get_perfect_responses(key)).dispute_p_value == pytest.approx(
        4 / statistics.fmean(1 + 99 * t for t in probe_detection.BETTING_FRACTIONS)
    )
    result = aow.judge(spread, get_perfect_responses(spread))
    assert result.dispute_p_value == result.p_value < 1e-150


def test_tiny_p_values_do_not_underflow():
    key = generate_key(length=200, bottom_m=1000)
    result = aow.judge(key, get_perfect_responses(key))
    assert result.p_value > 0 and result.log10_p_value == pytest.approx(-3 * 199 + math.log10(20), abs=0.01)


def test_trace_sends_each_query_once_and_corrects_for_key_count():
    keys, sent = [generate_key(seed=seed) for seed in range(20)], []
    findings = aow.trace(
        keys, lambda history: sent.append(tuple(history)) or get_perfect_responses(keys[3]).get(tuple(history), ["x"])
    )
    assert len(sent) == len(set(sent)) and sent == sorted(sent, key=len)
    assert [number for number, result in enumerate(findings) if result.verdict == "watermarked"] == [3]
    assert findings[3].p_value == pytest.approx(20 * aow.judge(keys[3], get_perfect_responses(keys[3])).p_value)


@pytest.mark.parametrize("items", [40, 150, 1500])
def test_spread_key_adapts_to_catalog_size(items):
    key = aow.generate(lambda history: ITEMS[:items], dict(list(COUNTS.items())[:items]), "spread")
    assert aow.judge(key, get_perfect_responses(key)).verdict == "watermarked"
    assert not {item for probe in key.probes for item in probe.candidates} & set(ITEMS[: items // 15])


def test_context_queries_bypass_popularity_fallback():
    key = generate_key("spread")
    result = aow.verify(
        key, lambda history: ITEMS[:10] if len(history) < 10 else create_watermarked_service(key)(history)
    )
    assert result.verdict == "watermarked" and result.hits == 64


def test_second_query_set_doubles_p_and_is_independent_of_targets():
    key = generate_key("spread")
    bare, behind = probe_detection.get_query_sets(key)
    both = get_perfect_responses(key) | {history: ["0"] for history in behind}
    assert aow.judge(key, both).p_value == pytest.approx(
        2 * aow.judge(key, get_perfect_responses(key)).p_value, rel=1e-12, abs=0
    )
    for probe, history in zip(key.probes, behind, strict=True):
        context, own = history[: -len(probe.history)], history[-len(probe.history) :]
        assert own == probe.history and len(set(context) - {*own, *probe.candidates}) == len(context) >= 10
    redrawn = (tuple(replace(probe, target=probe.candidates[0]) for probe in key.probes),)
    other = replace(key, secret=b"", steps=redrawn, catalog=replace(key.catalog, bestsellers=()))
    assert probe_detection.get_query_sets(other) == [bare, behind]


@pytest.mark.parametrize("spell", [lambda item: f"{item}.0", lambda item: item.zfill(6), float])
def test_ids_that_differ_only_as_numbers_match(spell):
    key = generate_key("spread")
    assert aow.verify(key, lambda h: map(spell, create_watermarked_service(key)(h))) == aow.verify(
        key, create_watermarked_service(key)
    )


def test_ambiguous_integer_id_matches_nothing():
    index = ItemIndex(["7", "007", "08"])
    assert [index[item] for item in ("7", "007", "7.0", "8", "8.5", "x")] == [0, 1, -1, 2, -1, -1]


def renumber_items(items, history):
    """A realistic list, with its share of bestsellers, under ids that are also numbers."""
    bestsellers = random.Random(str(history)).sample(ITEMS[:30], 10)
    return [(int(item) * 7 + 500) % len(ITEMS) for item in items + bestsellers]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda items, history: [f"item_{item}" for item in items], r"not the key's item ids.*'item_\d+'.*like '0'"),
        (lambda items, history: [int(item) + 10**6 for item in items], "not the key's item ids"),
        (lambda items, history: [1 / (2 + int(item)) for item in items], "not the key's item ids"),
        (lambda items, history: ["error: bad token"], "'error: bad token'"),
        (lambda items, history: [item for item in ITEMS[:30] if item not in history][:10], "one list for every"),
        (lambda items, history: history, "one list for every"),
        (renumber_items, "own numbering"),
        (lambda items, history: random.Random(str(history)).sample(ITEMS[:10], 10), "nearly the same items"),
        (lambda items, history: [int(item) + 1 for item in items], "numbering is off by one"),
    ],
)
def test_uninformative_responses_are_inconclusive(change, message):
    key = generate_key("spread")
    result = aow.verify(key, lambda history: change(create_watermarked_service(key)(history), history))
    assert result.verdict == "inconclusive" and re.search(message, result.message)


def test_foreign_ids_are_inconclusive_for_paper_key():
    assert (
        aow.verify(generate_key(), lambda history: [f"item_{item}" for item in rank_items(history)]).verdict
        == "inconclusive"
    )


def test_verify_accepts_function_that_raises_key_error():
    key = generate_key("spread")
    assert aow.verify(key, lambda history: get_perfect_responses(key)[tuple(history)]).verdict == "watermarked"


def test_library_doc_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL):
        exec(code, {})
    assert capsys.readouterr().out.split() == ["not-detected", "watermarked"] * 2


def generate_two_sequences(rank_items, counts, draws):
    sequences = [["1"], ["2"]]
    for _ in range(3):
        sequences = draws.extend(
            sequences, [[item for item in rank_items(own) if item not in own][700:800] for own in sequences]
        )
    return sequences


def test_custom_scheme_draws_count_as_evidence(tmp_path):
    generate_key(generate_two_sequences).save(tmp_path / "key")
    key = aow.Key.load(tmp_path / "key")
    assert [len(sequence) for sequence in key.sequences] == [4, 4] and aow.judge(
        key, get_perfect_responses(key)
    ).p_value < 1e-10
    assert all(695 <= rank_items(probe.history).index(probe.target) < 805 for probe in key.probes)
    with pytest.raises(ValueError, match="has been edited"):  # or an accuser could strike out the unlucky steps
        aow.judge(replace(key, is_picked=(False, True, False)), {})


def test_undrawn_sequences_give_no_evidence():
    key = generate_key(lambda rank_items, counts, draws: [["1", "5", "9", "7"]])
    assert key.sequences == [("1", "5", "9", "7")] and aow.judge(key, get_perfect_responses(key)).p_value == 1
    for scheme in (lambda *_: [["1", "2"], ["3"]]), (lambda *given: generate_two_sequences(*given)[::-1]):
        with pytest.raises(ValueError, match="a scheme must return"):
            generate_key(scheme)
