"""Checks of services that filter, vary, refuse and echo, and the bundles that come of them."""

import json
import random
import resource
import string
import urllib.parse

import numpy as np
import pytest
from conftest import run_script, run_script_process

import aow
import checkpoints
from aowkit import keystore
from aowkit.client import endpoint, lists, literals, retrying
from aowkit.client.id_map import IdMap
from aowkit.client.transcripts import Transcript
from aowkit.grain import design, fit
from aowkit.grain.lists import encode_responses
from aowkit.items import ItemIndex

ITEMS = [str(1000 + index) for index in range(300)]
COUNTS = [3000 // (index + 1) for index in range(300)]
INPUT_EMBEDDING, ITEM_EMBEDDING = np.random.default_rng(0).normal(size=(2, 300, 16))
OTHER_EMBEDDING = ITEM_EMBEDDING + np.random.default_rng(1).normal(size=(300, 16))


def compute_states(histories):
    return np.array([INPUT_EMBEDDING[[int(item) - 1000 for item in history[-3:]]].mean(0) for history in histories])


def recommend(item_embedding, history, offsets=0):
    scores = item_embedding @ compute_states([history])[0] + offsets
    return [ITEMS[index] for index in np.argsort(-scores)[:10]]


@pytest.fixture(scope="module")
def grain(tmp_path_factory):
    """A key's path, and the watermarked item embedding."""
    key, item_embedding = aow.mark(ITEMS, COUNTS, ITEM_EMBEDDING, compute_states, seed=0)
    path = tmp_path_factory.mktemp("grain") / "grain.key"
    key.save(path)
    return path, item_embedding


def run_verify(key_path, *flags):
    return json.loads(run_script("verify", "--key", key_path, "--json", "--top-k", 10, *flags))


def send_items(request, items):
    request.respond(json.dumps({"items": items}).encode())


def test_request_forged_from_the_signs_is_not_established(grain, start_server, tmp_path):
    key = aow.Key.load(grain[0])
    # The accuser excludes the items whose fitted change in an innocent service disagrees with the signs.
    innocent_lists = [recommend(OTHER_EMBEDDING, query) for query in key.reference.queries]
    weights = fit.fit_suspect(key.reference, encode_responses(key.reference, innocent_lists)).sign_weights
    agreements = (weights * key.compute_signs()).sum(1)
    chosen_ids = ",".join(key.reference.items[index] for index in np.flatnonzero(agreements < 0))

    def handle_request(request):
        body = json.loads(request.body)
        is_excluded = np.isin(np.array(ITEMS, int), body["exclude"])
        send_items(request, recommend(OTHER_EMBEDDING, body["history"], -100 * is_excluded))

    flags = (
        "--url",
        start_server(handle_request, "HTTP/1.1"),
        "--body",
        f'{{"history": {{history}}, "exclude": [{chosen_ids}]}}',
    )
    result = run_verify(grain[0], *flags, "--pause", 0, "--transcript", tmp_path / "t", "--bundle", tmp_path / "bundle")
    report = (tmp_path / "bundle/report.md").read_text()
    assert result["p_value"] < 1e-5
    assert result["dispute_p_value"] == 1
    assert report.startswith("# Watermark check: not established")
    assert "request named items" in report and chosen_ids[:9] not in report
    assert run_verify(grain[0], "--lists", tmp_path / "bundle/transcript.jsonl")["dispute_p_value"] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("exclude=1001%2C1002&k=10", True),
        ('{"filter": {"not": ["1001", "1002"]}}', True),
        ("&".join(f"not={item}" for item in ITEMS[:9]), True),
        (" ".join(ITEMS[:9]), True),
        ('{"history": {history}, "k": 1000, "timeout": 1200}', False),
    ],
)
def test_contains_item_ids_finds_lists_but_not_incidental_numbers(text, expected):
    assert literals.contains_item_ids([text], ItemIndex(ITEMS)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_no_secret_in_the_request_reaches_a_file_or_a_message(grain, seed, start_server, tmp_path, capsys):
    generator = random.Random(seed)
    words = ["".join(generator.choices(string.ascii_letters, k=generator.randint(5, 20))) for _ in range(9)]
    secrets = [word + generator.choice(["", "==", ":x", "/+1", "-0.a"]) for word in words]
    quoted = [urllib.parse.quote(secret, safe=generator.choice(["", "=:+"])) for secret in secrets]
    body = json.dumps({"history": "{history}", "a": {"b": [{"c": secrets[4]}]}, secrets[5]: 1})

    def handle_request(request):
        echoes = [urllib.parse.unquote(request.path), request.body.decode(), str(request.headers), *secrets[:8]]
        generator.shuffle(echoes)
        send_items(request, ["<img src=x>", *echoes])

    flags = [
        "--url",
        f"{start_server(handle_request)}/{quoted[0]}/x?a={quoted[1]}&{quoted[2]}&b=1;{quoted[3]}#{quoted[8]}",
    ]
    flags += ["--body", body, "--header", f"X-Login: alice:{secrets[6]}", "--header", f"Cookie: a={secrets[7]}; b=2"]
    flags += ["--pause", 0, "--max-queries", 250, "--transcript", tmp_path / "t", "--bundle", tmp_path / "bundle"]
    output = run_script("verify", "--key", grain[0], *flags) + capsys.readouterr().err
    output += "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert not [word for word in words if word in output]
    report = (tmp_path / "bundle/report.md").read_text()
    assert "img src" in report and "<img" not in report
    assert (tmp_path / "bundle/.gitignore").read_text() == "*\n"


@pytest.mark.parametrize("is_copy", [True, False])
def test_check_survives_varying_lists_a_quota_a_length_limit_and_delisted_ids(grain, is_copy, start_server, tmp_path):
    generator = np.random.default_rng(0)
    delisted = set(ITEMS[25::50])
    state = {"quota": 0, "item_embedding": grain[1] if is_copy else OTHER_EMBEDDING}

    def handle_request(request):
        history = json.loads(request.body)["history"]
        state["quota"] -= 1
        if state["quota"] < 0:
            request.respond(status=429, Retry_After=86400)
        elif len(history) > 20 or delisted.intersection(history):
            request.respond(status=422)
        else:
            send_items(request, recommend(state["item_embedding"], history, generator.normal(0, 0.3, 300)))

    flags = "--url", start_server(handle_request, "HTTP/1.1"), "--pause", 0, "--max-history", 20
    for transcript_flag in "--transcript", "--resume":
        state["quota"] = 1200
        with pytest.raises(ValueError, match="continue later with --resume"):
            run_verify(grain[0], *flags, transcript_flag, tmp_path / "t")

    state["quota"] = 1900  # too few to repeat the refused queries
    item_embedding = state["item_embedding"]
    state["item_embedding"] = OTHER_EMBEDDING if is_copy else grain[1]
    with pytest.raises(ValueError, match="may be another service"):
        run_verify(grain[0], *flags, "--resume", tmp_path / "t")
    state["item_embedding"] = item_embedding
    result = run_verify(grain[0], *flags, "--resume", tmp_path / "t", "--bundle", tmp_path / "bundle")
    assert result["verdict"] == ("watermarked" if is_copy else "not-detected")
    assert result == run_verify(grain[0], "--lists", tmp_path / "t")
    assert ("queries have no list" in (tmp_path / "bundle/report.md").read_text()) == is_copy


def test_check_that_stops_short_is_inconclusive(grain, run):
    key = aow.Key.load(grain[0])
    evidence = aow.verify(key, lambda history: recommend(ITEM_EMBEDDING, history), max_queries=250)
    assert evidence.verdict == "inconclusive"
    assert "3,750 of the key's 4,000 queries remain" in evidence.message

    key, oracle = aow.Key.load(run / "spread.key"), checkpoints.load(run / "oracle.pt")
    histories = [probe.history for probe in key.probes]
    evidence = aow.judge(key, dict(zip(histories, oracle.recommend(histories, 100), strict=True)))
    assert "64 of the key's 128 queries remain" in evidence.message


def test_unknown_status_is_treated_as_its_class_over_one_connection(start_server):
    statuses = iter([520, 522, 200, 431, 200])
    client_addresses = set()

    def handle_request(request):
        client_addresses.add(request.client_address)
        request.respond(b'{"items": [1]}', next(statuses))

    client = retrying.RetryingClient(endpoint.Endpoint(start_server(handle_request, "HTTP/1.1")), pause=0)
    assert [client.fetch_list(["7"]) for _ in range(3)] == [["1"], [], ["1"]]
    assert len(client_addresses) == 1


def test_endpoint_reconnects_when_the_server_closes_an_idle_connection(start_server):
    def handle_request(request):
        send_items(request, [1])
        request.close_connection = True

    suspect = endpoint.Endpoint(start_server(handle_request, "HTTP/1.1"))
    assert [suspect(["7"]) for _ in range(3)] == [[1]] * 3


def test_transcript_larger_than_any_line_limit_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "MAX_LINE_BYTES", 1000)
    transcript = Transcript()
    transcript.create_file(tmp_path / "t")
    for item in ITEMS:
        transcript.add_response((item,), ITEMS[:10])
    with pytest.raises(ValueError, match="above the limit"):
        transcript.add_response(("7",), ITEMS)
    transcript.close()
    assert len(Transcript.load(tmp_path / "t").responses) == len(ITEMS)


def test_largest_grain_key_fits_the_key_limit():
    width = design.MAX_WIDTH
    array_bytes = 2 * design.MAX_EMBEDDING_ENTRIES + 2 * design.MAX_QUERIES * width + 4 * width**2
    array_bytes += 4 * design.MAX_QUERIES * (design.MAX_QUERY_LENGTH + 2) + 8 * design.MAX_ITEMS
    assert 4 / 3 * array_bytes + design.MAX_ID_BYTES < keystore.MAX_KEY_BYTES


def test_malformed_key_is_refused_within_a_memory_limit(tmp_path):
    (tmp_path / "key").write_bytes(b"[" + b"[]," * 40 * 2**20 + b"[]]")

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    result = run_script_process("verify", "--key", tmp_path / "key", "--lists", "unused", preexec_fn=limit_memory)
    assert result.returncode == 2 and "exceeds a key's limit" in result.stderr


@pytest.mark.parametrize(("delimiter", "ending"), [(",", "\n"), (";", "\r\n"), ("\t", "\n")])
def test_id_map_reads_any_delimiter_and_skips_incomplete_rows(delimiter, ending, tmp_path):
    (tmp_path / "map").write_text("ours,theirs\na,x\nb,\nc,\nd,y\n".replace(",", delimiter), newline=ending)
    id_map = IdMap(tmp_path / "map", set("abcd"))
    assert id_map.to_suspect_ids(list("abcd")) == ["x", "y"]
    assert id_map.to_key_ids(["y", "a"]) == ["d", "?a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("x,a\ny,b\n", "columns swapped"), ("a,x\nb,y\nc,x\n", "lines 1 and 3"), ("p,q\n", "none of the key's ids")],
)
def test_id_map_error_names_its_cause(content, message, tmp_path):
    (tmp_path / "map").write_text(content)
    with pytest.raises(ValueError, match=message):
        IdMap(tmp_path / "map", set("abcd"))
