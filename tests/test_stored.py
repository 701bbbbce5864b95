"""Files of every released format, as that release wrote them. Never regenerate one; add a file for a new format."""

import json
from pathlib import Path

import pytest
import torch
from conftest import run_script

import aow
import checkpoints
import thief
from aowkit.logs.dataset import Dataset
from aowkit.nn import rules

STORED = Path(__file__).parent / "stored"


def test_dataset_v1_loads():
    data = Dataset.load(STORED / "data-v1.npz")
    assert data.summary == {"name": "synthetic", "users": 30, "items": 30, "interactions": 182}
    assert next(data.iter_histories()) == ("1", ["4", "16", "2", "22", "29"])


@pytest.mark.parametrize(("name", "expected"), [("fast-v1.pt", "27 23 20 9 16"), ("paper-v1.pt", "20 11 24 26 17")])
def test_checkpoint_v1_gives_same_lists(name, expected):
    assert checkpoints.load(STORED / name).recommend([["3", "1", "4"]], 5) == [expected.split()]


def test_probe_key_v1_and_transcript_v1_give_same_p():
    published = "9c01ff0620dd8147dc496b3e93420a8ab16b32bdca96a53d605ba9f969a6a694"
    flags = "--key", STORED / "key-v1.json", "--lists", STORED / "transcript-v1.jsonl", "--commitment", published
    result = json.loads(run_script("verify", *flags, "--json"))
    assert (result["verdict"], result["hits"], result["p_value"]) == ("watermarked", 7, pytest.approx(2.8193206e-06))


def test_checkpoint_v2_keeps_serving_rules():
    served = checkpoints.load(STORED / "rules-v2.pt").recommend([["3", "1", "4"], ["3"]], 5)
    assert served == [["20", "16", "26", "18", "24"], ["30", "29", "28", "27", "26"]]


def test_checkpoint_v1_keeps_serving_rules(tmp_path):
    record, history = torch.load(STORED / "fast-v1.pt"), ["3", "1", "4"]
    blocked = torch.full((30, 1), json.loads(record["items"]).index("27"))
    torch.save(record | {"blocked": blocked, "shuffled": 2}, tmp_path / "thief.pt")
    (served,) = checkpoints.load(tmp_path / "thief.pt").recommend([history], 30)
    assert (set(served[:2]), served[2:4], served[-1]) == ({"23", "20"}, ["9", "16"], "27")


@pytest.mark.parametrize(("name", "least"), [("grain-key-v2.json", 104), ("grain-share-v2.json", 4.4)])
def test_grain_key_v2_and_transcript_v2_give_same_p(name, least, tmp_path):
    published = "13fb5c6cc2b55795620f9178a7d085422ef6af650c8ea5ec3498587cbc6a9eb5"
    aow.Key.load(STORED / name).save(tmp_path / "key")
    flags = "--key", tmp_path / "key", "--lists", STORED / "transcript-v2.jsonl", "--commitment", published
    assert json.loads(run_script("verify", *flags, "--json"))["log10_p_value"] < -least


def test_grain_key_v2_aligns_to_later_share():
    key = aow.Key.load(STORED / "grain-key-v2.json")
    third = key.reference.queries[key.share_offsets[2] :]
    assert key.align_to_queries(set(third[:250])).reference.queries == third


def test_grain_key_v3_and_transcript_v3_give_same_p():
    published = "5bca2336c33dd323a166a64347ce16f4b5cd3db4841c894df6d902ddc146530d"
    flags = "--key", STORED / "grain-key-v3.json", "--lists", STORED / "transcript-v3.jsonl", "--commitment", published
    assert json.loads(run_script("verify", *flags, "--json"))["log10_p_value"] == pytest.approx(-62.3, abs=1)


def test_checkpoint_v3_gives_same_lists_and_keeps_provenance():
    model = checkpoints.load(STORED / "marked-v3.pt")
    assert model.recommend([["3", "1", "4"]], 5) == [["24", "7", "10", "9", "13"]]
    assert model.provenance.has_watermark_sequences and not model.provenance.has_grain


def test_scheme_key_v4_and_transcript_v4_give_same_p_without_plugin():
    published = "74c61db4683ef168039a631dc9bad16db1862304a930a9f7bfff6dcd8396cbf6"
    flags = "--key", STORED / "scheme-key-v4.json", "--lists", STORED / "transcript-v4.jsonl", "--commitment", published
    result = json.loads(run_script("verify", *flags, "--json"))
    assert (result["hits"], result["p_value"]) == (8, pytest.approx(5.701031e-06))


def test_multi_step_scheme_key_loads():
    assert aow.Key.load(STORED / "scheme-key-v1.json").sequences == [("1", "23", "26"), ("2", "24", "29")]


def test_saved_checkpoint_keeps_stored_names(tmp_path):
    checkpoints.save(checkpoints.load(STORED / "paper-v1.pt"), tmp_path / "model.pt")
    old, new = torch.load(STORED / "paper-v1.pt"), torch.load(tmp_path / "model.pt")
    assert new["weights"].keys() == old["weights"].keys()
    assert old["architecture"].items() <= new["architecture"].items()


def test_rule_and_attack_names_are_unchanged():
    assert " ".join(rules.RULES) == "exclude_seen popular block shuffle rerank blend divert route"
    assert " ".join(thief.ATTACKS) == (
        "honest prune average demote forget noise project reflect remark shuffle popular rerank blend route "
        "spot-by-rule spot scan"
    )


def test_release_record_keeps_stored_flag_names(tmp_path, monkeypatch):
    def stop_with_flags(args, inputs, releases):
        raise LookupError(inputs["flags"])

    monkeypatch.setattr("protect.create_release", stop_with_flags)
    with pytest.raises(LookupError) as error:
        run_script("protect", STORED / "data-v1.npz", "--out", tmp_path, "--lr", 0.1, "--batch-size", 8, "--width", 16)
    defaults = {"drop_incomplete": False, "float32": False, "longer": 1.0, "merge_repeats": False, "profile": "fast"}
    assert error.value.args[0] == defaults | {"seed": 0, "rate": 0.1, "rows": 8, "width": 16}
