"""verify.py with each kind of suspect."""

import gzip
import json
import os
import signal
import ssl
import subprocess
import sys
import time
import urllib.parse
from unittest import mock

import pytest
import torch
from conftest import ROOT, hide_module, run_process, run_script, run_script_process

import aow
import checkpoints
from aowkit.client import endpoint, lists, literals, retrying
from aowkit.items import ItemIndex

TOKEN = "s3cret-t0ken"


def run_verify(run, *flags, key="spread.key"):
    return json.loads(run_script("verify", "--key", run / key, "--json", *flags))


def create_list_fetcher(url, headers=None, timeout=10, **options):
    client = endpoint.Endpoint(url, headers=headers or {}, timeout=timeout)
    redactor = literals.Redactor(client.literal_texts, ItemIndex(["1", "4"]))
    return retrying.RetryingClient(client, redactor=redactor, **options).fetch_list


def test_exit_code_follows_verdict(run, tmp_path):
    (tmp_path / "empty").touch()
    suspects = ("--model", run / "spread.pt"), ("--model", run / "oracle.pt"), ("--lists", "none"), ("--lists", "empty")
    results = [
        run_script_process("verify", "--key", run / "spread.key", *suspect, cwd=tmp_path) for suspect in suspects
    ]
    assert [result.returncode for result in results] == [0, 1, 2, 3]
    assert "watermarked (p = " in results[0].stdout and "query it again" in results[3].stdout


def test_written_queries_give_same_verdict_as_checkpoint(run, tmp_path):
    queries, answers = tmp_path / "queries", tmp_path / "lists"
    run_script("verify", "--key", run / "spread.key", "--write-queries", queries)
    assert queries.stat().st_mode & 0o777 == 0o600
    answered = run_script("models", "recommend", "--model", run / "spread.pt", "--queries", queries, "--top-k", 100)
    retries = "".join(lists.format_line(record | {"items": ["1"]}) for record in lists.read_records(queries))
    answers.write_text(answered + retries)  # only the first response counts
    assert run_verify(run, "--lists", answers) == run_verify(run, "--model", run / "spread.pt")


def test_commitment_must_match_key(run):
    flags = "--model", run / "spread.pt", "--commitment"
    assert run_verify(run, *flags, aow.Key.load(run / "spread.key").commitment.upper())["verdict"] == "watermarked"
    with pytest.raises(ValueError, match="not the key that was committed"):
        run_verify(run, *flags, aow.Key.load(run / "paper.key").commitment)


def test_verify_names_leaked_key_among_several(run):
    output = run_script(
        "verify", "--key", run / "paper.key", run / "spread.key", "--model", run / "spread.pt", "--json"
    )
    verdicts = {result["key"]: result["verdict"] for result in map(json.loads, output.splitlines())}
    assert verdicts == {str(run / "paper.key"): "not-detected", str(run / "spread.key"): "watermarked"}


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"history": "12"}', '{"history": [1], "items": [{"id": 1}]}', "[" * 10**5]
)
def test_read_records_names_malformed_line(line, tmp_path):
    (tmp_path / "lists").write_text('{"history": [1]}\n' + line)
    with pytest.raises(ValueError, match="line 2"):
        lists.read_records(tmp_path / "lists")


def test_read_records_raises_when_line_exceeds_limit(tmp_path):
    with open(tmp_path / "lists", "wb") as file:
        file.truncate(lists.MAX_LINE_BYTES + 1)
    with pytest.raises(ValueError, match="limit"):
        lists.read_records(tmp_path / "lists")


@pytest.mark.parametrize(
    ("flags", "history", "response"),
    [
        ([], lambda body: body["history"], lambda ids: {"items": ids}),
        (
            ["--body", '{"instances": [{numbers}]}', "--path", "predictions.0"],
            lambda body: body["instances"][0],
            lambda ids: {"predictions": [[int(ids[0]), *map(int, ids), 10**9]]},
        ),
        (
            ["--body", '{"seen": "{history}"}', "--path", "*.Id"],
            lambda body: body["seen"],
            lambda ids: [{"Id": i} for i in ids],
        ),
    ],
)
def test_online_check_replays_without_torch_and_stores_no_credential(
    run, start_server, tmp_path, flags, history, response
):
    model, tokens = checkpoints.load(run / "spread.pt"), set()

    def handle_request(request):
        tokens.add(request.headers["Authorization"])
        seen = list(map(str, history(json.loads(request.body))))
        request.respond(
            json.dumps(response([item for item in model.recommend([seen], 12)[0] if item not in seen])).encode()
        )

    common = "--key", run / "spread.key", "--json"
    online = run_script_process(
        *(
            "verify",
            *common,
            "--url",
            f"{start_server(handle_request)}/?key={TOKEN}",
            *flags,
            "--pause",
            0,
            "--top-k",
            5,
        ),
        *("--header", "Authorization: Bearer ${TOKEN}"),
        cwd=tmp_path,
        env=os.environ | {"TOKEN": TOKEN},
    )
    (transcript,) = tmp_path.iterdir()
    assert online.returncode == 0 and tokens == {f"Bearer {TOKEN}"}
    assert TOKEN not in online.stdout + online.stderr + transcript.read_text()
    assert (
        run_script_process("verify", *common, "--lists", transcript, env=hide_module("torch", tmp_path)).stdout
        == online.stdout
    )


def test_retries_honor_retry_after_and_are_bounded(start_server):
    timestamps = []

    def handle_request(request):
        timestamps.append(time.monotonic())
        if len(timestamps) == 2:
            return request.respond(b'{"items": [1]}')
        request.respond(status=429, Retry_After=int(len(timestamps) == 1))

    url = start_server(handle_request)
    client = create_list_fetcher(url, pause=0.05, retries=1)
    assert [client(["1"]) for _ in range(4)] == [["1"], [], [], []]
    assert len(timestamps) == 8 and timestamps[1] - timestamps[0] >= 1 and timestamps[2] - timestamps[1] >= 0.05
    with pytest.raises(ValueError, match="3 queries in a row"):
        list(map(create_list_fetcher(url, pause=0, retries=0), [["1"]] * 3))
    assert (
        retrying.parse_retry_after("Wed, 21 Oct 2015 07:28:00 GMT") == 0 and retrying.parse_retry_after("soon") is None
    )


def test_redirect_is_not_followed(start_server):
    requests = []
    elsewhere = start_server(requests.append)
    client = create_list_fetcher(
        start_server(lambda request: request.respond(status=307, Location=elsewhere)), headers={"K": TOKEN}
    )
    with pytest.raises(ValueError, match="redirects are not followed"):
        client(["1"])
    assert not requests


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"body": TOKEN.encode(), "status": 401}, "HTTP 401"),
        ({"body": TOKEN.encode()}, "not JSON with a list"),
        ({"body": b'{"other": []}'}, "not JSON with a list"),
        ({"body": b" " * (endpoint.MAX_RESPONSE_BYTES + 1)}, "limit"),
        ({"body": gzip.compress(b" " * 10**7), "Content_Encoding": "gzip"}, "limit"),
        ({"status": 503, "Retry_After": 9999}, "Retry-After: 9999, above the maximum"),
        ({"status": 503, "Retry_After": "9" * 5000}, "above the maximum"),
    ],
)
def test_response_errors_repeat_no_credential(start_server, answer, message):
    with pytest.raises(ValueError, match=message) as caught:
        create_list_fetcher(start_server(lambda request: request.respond(**answer)))(["1"])
    assert TOKEN not in str(caught.value)


def test_echoed_credential_is_redacted(start_server):
    url = start_server(lambda request: request.respond(json.dumps({"items": [request.headers["K"], "4"]}).encode()))
    assert create_list_fetcher(url, headers={"K": f"Bearer {TOKEN}"})(["1"]) == ["[removed]", "4"]


def test_slow_response_times_out(start_server, capsys):
    sent = []

    def handle_request(request):
        request.respond(Content_Length=100)
        for _ in range(100):
            sent.append(request.wfile.write(b" "))
            time.sleep(0.05)

    assert create_list_fetcher(start_server(handle_request), timeout=0.2, retries=0)(["1"]) == []
    assert len(sent) < 100 and "went unanswered" in capsys.readouterr().err  # it did not wait for the last byte


def test_interrupted_check_keeps_transcript(run, start_server, tmp_path):
    statuses = iter([200, 404, 403])
    url = start_server(lambda request: request.respond(b'{"items": [1]}', next(statuses)))
    for message in ("HTTP 403", "never overwritten.*--resume"):
        with pytest.raises(ValueError, match=message):
            run_verify(run, "--url", url, "--pause", 0, "--transcript", tmp_path / "t")
    assert [record["items"] for record in lists.read_records(tmp_path / "t")] == [["1"], []]


@pytest.mark.parametrize("flags", [["--header", TOKEN], ["--header", f"K: {TOKEN}\nX: 1"], ["--header", "K:", TOKEN]])
def test_header_error_repeats_no_credential(run, start_server, flags):
    with pytest.raises(ValueError, match="--header") as caught:
        run_verify(run, "--url", start_server(print), *flags)
    assert TOKEN not in str(caught.value)


def test_every_failure_exits_with_code_2(run, tmp_path):
    record = torch.load(run / "spread.pt")
    record["weights"]["head.norm.weight"][0] = torch.nan
    torch.save(record, tmp_path / "nan.pt")
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "exits.py").write_text("raise SystemExit(1)")
    for flags, environment, message in (
        (("--model", run / "spread.pt"), hide_module("torch", tmp_path), "needs torch"),
        (("--model", "nan.pt"), None, "NaN"),
        (("--suspect", "broken.py:f"), None, "ZeroDivisionError in broken.py, line 1"),
        (("--suspect", "exits.py:f"), None, "exited"),
    ):
        result = run_script_process("verify", "--key", run / "spread.key", *flags, cwd=tmp_path, env=environment)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1) and message in result.stderr


@pytest.mark.parametrize(
    ("recorded", "used"),
    [({"alpha": 0.5}, 1e-5), ({"alpha": 0.5, "transcript": 1}, 1e-5), ({"alpha": 1e-9, "transcript": 1}, 1e-9)],
)
def test_file_cannot_raise_alpha(run, recorded, used, tmp_path):
    probes = aow.Key.load(run / "paper.key").probes
    records = [{"history": probe.history, "items": [probe.target if probe is probes[0] else "1"]} for probe in probes]
    (tmp_path / "lists").write_text("".join(lists.format_line(record | recorded) for record in records))
    result = run_verify(run, "--lists", tmp_path / "lists", key="paper.key")
    assert result["p_value"] < 0.5 and result["verdict"] != "watermarked" and result["alpha"] == used
    assert result["commitment"] == aow.Key.load(run / "paper.key").commitment


def test_redaction_keeps_key_ids(start_server, tmp_path):
    items = [f"https://shop.test/{number}" for number in range(200)]
    key = aow.generate(lambda history: items, dict.fromkeys(items, 5), "spread")
    key.save(tmp_path / "spread.key")
    targets = {probe.history[-1]: [probe.target] for probe in key.probes}
    url = start_server(
        lambda request: request.respond(json.dumps(targets[json.loads(request.body)["history"][-1]]).encode())
    )
    flags = "--url", url, "--path", "", "--pause", 0, "--header", "Origin: https://shop.test"
    assert run_verify(tmp_path, *flags, "--transcript", tmp_path / "t")["verdict"] == "watermarked"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_output_never_overwrites_reformatted_key_or_transcript(run, encoding, tmp_path):
    key = json.dumps(json.loads((run / "paper.key").read_text()), indent=4, sort_keys=True)
    for text in key, (ROOT / "tests/stored/transcript-v1.jsonl").read_text():
        (tmp_path / "kept").write_text(text, encoding)
        with pytest.raises(ValueError, match="never overwritten"):
            run_script("verify", "--key", run / "paper.key", "--write-queries", tmp_path / "kept")
        assert (tmp_path / "kept").read_text(encoding) == text


def test_killed_check_resumes_from_transcript(run, start_server, tmp_path):
    service, sent, transcript = checkpoints.load(run / "spread.pt"), [], tmp_path / "t"

    def handle_request(request):
        sent.append(json.loads(request.body)["history"])
        if len(sent) == 20:
            child.send_signal(signal.SIGKILL)
            child.wait()
        request.respond(json.dumps({"items": service.recommend(sent[-1:], 100)[0]}).encode())

    flags = "--url", start_server(handle_request), "--pause", "0"
    child = subprocess.Popen(
        [sys.executable, ROOT / "verify.py", "--key", run / "spread.key", *flags, "--transcript", transcript]
    )
    assert child.wait() == -signal.SIGKILL and len(lists.read_records(transcript)) == 19
    transcript.write_text(transcript.read_text() + '{"history": ["cut sh')
    with pytest.raises(ValueError, match="not a transcript of this suspect"):
        run_verify(run, "--url", start_server(print), "--resume", transcript)
    assert run_verify(run, *flags, "--resume", transcript) == run_verify(run, "--lists", transcript)
    assert len(sent) == 129 + 7 and len(lists.read_records(transcript)) == 128
    assert run_verify(run, "--lists", transcript)["verdict"] == "watermarked"


def test_endpoint_handles_gzip_and_early_hints(start_server):
    def handle_request(request):
        request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * 2)
        content = json.dumps({"items": [request.headers["User-Agent"], request.headers["Accept-Encoding"]]})
        request.respond(gzip.compress(content.encode()), Content_Encoding="gzip")

    assert create_list_fetcher(start_server(handle_request))(["1"]) == ["aow-verify", "gzip"]


@pytest.mark.parametrize("form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y"])
def test_retry_after_dates_are_gmt(form):
    try:
        with mock.patch.dict(os.environ, TZ="EAST-9"):
            time.tzset()
            assert retrying.parse_retry_after(time.strftime(form, time.gmtime(time.time() + 1000))) == pytest.approx(
                1000, abs=60
            )
    finally:
        time.tzset()


def test_certificate_error_names_reason(start_server, monkeypatch):
    error = ssl.SSLCertVerificationError()
    error.verify_message = "certificate has expired"
    monkeypatch.setattr(ssl.SSLContext, "wrap_socket", mock.Mock(side_effect=error))
    with pytest.raises(ValueError, match=r"certificate is not trusted: certificate has expired.*SSL_CERT_FILE"):
        create_list_fetcher(start_server(print).replace("http", "https"))(["1"])


def test_render_url_encodes_placeholders():
    assert endpoint.render_url("/{last}?h={history}&k={k}", ["a/b", "c d,"], 5) == "/c%20d%2C?h=a%2Fb,c%20d%2C&k=5"
    assert endpoint.render_url("{numbers}", ["6.0", "007"], 5) == "6,7"


def create_shop_handler(service):
    """One service with every kind of interface. Under /sku it has ids of its own."""

    def build_response(method, path, query, body):
        def recommend_items(history):
            return service.recommend([history], 100)[0]

        match method, path:
            case "GET", ["recommend"]:
                return {"items": recommend_items(query["seen"][0].split(","))}
            case "GET", ["similar", item]:
                return {"items": recommend_items([item])}
            case "POST", ["sku"]:
                return {
                    "items": [f"sku-{item[::-1]}" for item in recommend_items([sku[:3:-1] for sku in body["history"]])]
                }
            case "POST", ["infer"]:
                (tensor,) = body["inputs"]
                assert tensor["shape"] == [1, len(tensor["data"])]
                return {"outputs": [{"name": "items", "shape": [1, 100], "data": recommend_items(tensor["data"])}]}

    def handle_request(request):
        address = urllib.parse.urlsplit(request.path)
        parts = address.path.split("/")[1:], urllib.parse.parse_qs(address.query), json.loads(request.body or "0")
        request.respond(json.dumps(build_response(request.command, *parts)).encode())

    return handle_request


@pytest.mark.parametrize(
    "flags",
    [
        "--url {url}/recommend?seen={{history}}",
        "--url {url}/similar/{{last}}",
        "--url {url}/sku --id-map {directory}/map.csv",
        "--suspect {root}/examples/adapters.py:kserve_v2",
    ],
)
@pytest.mark.parametrize("model", ["grain.pt", "spread.pt"])
def test_verify_supports_each_request_style(run, start_server, flags, model, tmp_path, monkeypatch):
    service = checkpoints.load(run / model)
    monkeypatch.setenv("SERVICE", url := start_server(create_shop_handler(service)))
    (tmp_path / "map.csv").write_text("ours,theirs\n" + "".join(f"{item},sku-{item[::-1]}\n" for item in service.items))
    most = 4200 if "similar" in flags else 400  # it has few distinct questions
    keys = [run / "spread.key", run / "grain.key"]
    common = "--key", *keys, "--json", "--max-queries", most
    query_flags = flags.format(url=url, directory=tmp_path, root=ROOT).split()
    output = run_script("verify", *common, *query_flags, "--pause", 0, "--transcript", tmp_path / "t")
    for result in map(json.loads, output.splitlines()):
        if result["key"].endswith(model.replace("pt", "key")):
            assert result["p_value"] <= 1e-20
        else:
            assert result["verdict"] == "not-detected" or "queries remain" in result["message"]
        assert result["dispute_p_value"] == (1 if "--id-map" in flags else result["p_value"])
    assert run_script("verify", *common, "--lists", tmp_path / "t") == output
    assert "similar" not in flags or {len(record["history"]) for record in lists.read_records(tmp_path / "t")} == {1}


def test_resume_raises_for_another_service(run, start_server, tmp_path):
    services, sent = {name: checkpoints.load(run / f"{name}.pt") for name in ("spread", "oracle")}, []

    def handle_request(request):
        sent.append(json.loads(request.body)["history"])
        request.respond(json.dumps({"items": services[request.headers["Tenant"]].recommend(sent[-1:], 10)[0]}).encode())

    flags = "--url", start_server(handle_request), "--pause", 0, "--header"
    first = run_verify(run, *flags, "Tenant: spread", "--transcript", tmp_path / "t")
    with pytest.raises(ValueError, match="may be another service"):
        run_verify(run, *flags, "Tenant: oracle", "--resume", tmp_path / "t")
    sent.clear()
    assert run_verify(run, *flags, "Tenant: spread", "--resume", tmp_path / "t") == first and len(sent) == 8


@pytest.mark.parametrize("key", ["spread.key", "paper.key"])
def test_resume_repeats_failed_queries_unless_target_was_revealed(run, start_server, key, tmp_path):
    service, sent = checkpoints.load(run / key.replace(".key", ".pt")), []

    def handle_request(request):
        sent.append(json.loads(request.body)["history"])
        body = json.dumps({"items": service.recommend(sent[-1:], 100)[0]}).encode()
        request.respond(body, 429 if len(sent) in (2, 4) else 200)

    flags = "--url", start_server(handle_request), "--pause", 0, "--retries", 0
    first = run_verify(run, *flags, "--transcript", tmp_path / "t", key=key)
    resumed = run_verify(run, *flags, "--resume", tmp_path / "t", key=key)
    assert resumed == run_verify(run, "--lists", tmp_path / "t", key=key)
    if key == "spread.key":
        assert resumed == run_verify(run, "--model", run / "spread.pt")
    else:  # the third query has shown the second's target
        assert (first["answered"], resumed["answered"]) == (2, 3)


def test_wrong_url_path_stops_check_early(run, start_server, tmp_path):
    requests = []
    url = start_server(lambda request: requests.append(request.path) or request.respond(status=404))
    with pytest.raises(ValueError, match=r"no list for any of 30 queries \(HTTP 404\)"):
        run_verify(run, "--url", url, "--pause", 0, "--transcript", tmp_path / "t", key="grain.key")
    assert len(requests) == 30


def test_max_queries_applies_to_all_keys_together(run):
    keys = [aow.Key.load(run / f"{name}.key") for name in ("paper", "spread", "grain")]
    assert [len(aow.queries(keys, max_queries=most)) for most in (1000, 1132)] == [4 + 128 + 250, 1132]
    with pytest.raises(ValueError, match="at least 382 queries"):
        aow.trace(keys, pytest.fail, max_queries=250)


def test_adapter_imports_siblings_without_fcntl(run, tmp_path):
    (tmp_path / "client").mkdir()
    targets = {probe.history: [probe.target] for probe in aow.Key.load(run / "paper.key").probes}
    (tmp_path / "client/neighbour.py").write_text(f"TARGETS = {targets}")
    (tmp_path / "client/adapter.py").write_text("from neighbour import TARGETS\nf = lambda h: TARGETS[tuple(h)]")
    code = "import runpy, sys; sys.modules['fcntl'] = None; runpy.run_module('verify', run_name='__main__')"
    flags = "--key", run / "paper.key", "--suspect", tmp_path / "client/adapter.py:f", "--transcript", tmp_path / "t"
    assert "watermarked (p" in run_process(sys.executable, "-c", code, *flags, cwd=ROOT).stdout


def test_adapter_error_hides_message(run, tmp_path):
    for code in f"int({TOKEN!r})", f"token = {TOKEN!r} +", f"def f(history): yield int({TOKEN!r})":
        (tmp_path / "adapter.py").write_text(code)
        result = run_script_process("verify", "--key", run / "paper.key", "--suspect", "adapter.py:f", cwd=tmp_path)
        assert result.returncode == 2 and "in adapter.py, line 1" in result.stderr and TOKEN not in result.stderr


def test_verify_raises_when_flag_needs_other_suspect(run):
    with pytest.raises(ValueError, match="--transcript has no effect without --url or --suspect"):
        run_verify(run, "--model", run / "spread.pt", "--transcript", "t")
