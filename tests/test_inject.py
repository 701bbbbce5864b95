"""inject.py."""

import csv
import gzip
import json
import random
import re
from collections import defaultdict
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from conftest import run_script

from aowkit.logs import columns, injected_users
from aowkit.logs.dataset import Dataset
from aowkit.logs.events import iter_log_events
from aowkit.logs.options import ReaderOptions
from aowkit.logs.text_file import TextFile


def iter_events(run):
    for number, (user, history) in enumerate(Dataset.load(run / "data.npz").iter_histories()):
        for step, item in enumerate(history):
            yield user, item, step % 3 - 1, 10**9 + 5000 * number + 40 * step


FORMS = {
    "u.data": ("", "{}\t{}\t{}\t{}", "\n", "utf-8"),
    "ratings.dat": ("", "{}::{}::{}::{}000", "\n", "utf-8"),
    "sheet.csv": (
        "Clicks\r\nDate;Weight;Item;User\r\n",
        '"{4:%Y-%m-%dT%H:%M:%S}";"{2}";"{1}";"u{0:0>5}"',
        "\r\n",
        "utf-8-sig",
    ),
    "wide.csv.gz": ("user,item,rating,time\n", "{},{},{},{}", "\n", "utf-16"),
}


@pytest.mark.parametrize("name", FORMS)
def test_injected_rows_keep_format_and_satisfy_other_trainers(run, name, tmp_path):
    header, form, ending, encoding = FORMS[name]
    lines = [form.format(*event, datetime.fromtimestamp(event[3], UTC)) for event in iter_events(run)]
    original, source, out = (header + ending.join(lines)).encode(encoding), tmp_path / name, tmp_path / f"marked-{name}"
    source.write_bytes(gzip.compress(original) if name.endswith(".gz") else original)
    run_script("inject", source, "--key", run / "spread.key", "--out", out, "--encoding", encoding)

    copy = TextFile(out, encoding)
    assert b"".join(copy.iter_chunks()).startswith(original + ending.encode(encoding)[len("".encode(encoding)) :])
    layout = columns.find_layout(copy, ReaderOptions())
    rows, added = list(iter_log_events(layout)), defaultdict(list)
    real, timestamps = {row[0] for row in rows[: len(lines)]}, [row[2] for row in rows[: len(lines)]]
    for user, item, timestamp, cells in rows[len(lines) :]:
        assert float(cells[1 if name == "sheet.csv" else 2]) > 0 and user not in real
        added[user].append((item, timestamp))
    assert list(added) == (tmp_path / f"marked-{name}.users").read_text().split()
    for history in added.values():
        assert len(dict(history)) == len(history) >= 5
        assert all(later - earlier >= 256 for (_, earlier), (_, later) in pairwise(history))
    firsts = [history[0][1] for history in added.values()]
    assert min(timestamps) <= min(firsts) < min(timestamps) + 10**5 and max(timestamps) - 10**5 < max(firsts) < max(
        timestamps
    )


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_injected_rows_are_clicks_and_copy_no_user_data(run, name, tmp_path):
    real = [
        {
            "user": user,
            "item": int(item),
            "time": timestamp,
            "day": f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d}",
        }
        | {"email": f"person{user}@mail.test", "session": f"s-{user:0>6}-x", "title": f"Film {item}", "shop": "north"}
        | {"clicked": int(number % 50 == 49), "action": "click" if number % 50 == 49 else "impression"}
        for number, (user, item, _, timestamp) in enumerate(iter_events(run))
    ]
    source, out = tmp_path / name, tmp_path / f"marked-{name}"
    with source.open("w", newline="") as file:
        if name == "log.csv":
            csv.writer(file).writerows([real[0].keys(), *(row.values() for row in real)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in real)
    output = run_script("inject", source, "--key", run / "spread.key", "--out", out, "--set", "shop=south")

    lines = out.read_text().splitlines()
    added = list(csv.DictReader(lines) if name == "log.csv" else map(json.loads, lines))[len(real) :]
    assert out.stat().st_mode & 0o777 == 0o600
    assert f"{len(added):,} rows" in output and f"users ({len({row['user'] for row in added}) / 900:.2%})" in output
    for column in "email", "session":
        assert {row[column] for row in added}.isdisjoint(row[column] for row in real)
    one = "1" if name == "log.csv" else 1
    assert {(row["clicked"], row["action"], row["shop"]) for row in added} == {(one, "click", "south")}
    assert all(row["day"] == f"{datetime.fromtimestamp(int(row['time']), UTC):%Y-%m-%d}" for row in added)
    assert sum(row["title"] == f"Film {row['item']}" for row in added) > 0.8 * len(added)


def test_inject_raises_for_parquet(run, tmp_path):
    (tmp_path / "log").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match="cannot write Parquet"):
        run_script("inject", tmp_path / "log", "--key", run / "spread.key", "--out", tmp_path / "out")


def test_inject_raises_for_list_fields(run, tmp_path):
    users = Dataset.load(run / "data.npz").iter_histories()
    (tmp_path / "log").write_text("".join(json.dumps({"user": user, "item": items}) + "\n" for user, items in users))
    with pytest.raises(ValueError, match="cannot write into a list"):
        run_script("inject", tmp_path / "log", "--key", run / "spread.key", "--out", tmp_path / "out")


def test_long_histories_give_few_long_users():
    result = injected_users.summarize_log((str(user), str(item), 0, None) for user in range(10) for item in range(200))
    sequences = [(str(item), str(item + 100)) for item in range(24)]
    assert [
        len(history) for history in injected_users.generate_histories(sequences, result, None, random.Random(0))
    ] == [50] * 40


@pytest.mark.parametrize("scheme", ["paper", "spread"])
def test_trainer_without_key_learns_injected_watermark(run, scheme, tmp_path):
    (tmp_path / "clean.txt").write_text(run_script("data", "show", run / "data.npz"))
    run_script("inject", tmp_path / "clean.txt", "--key", run / f"{scheme}.key", "--out", tmp_path / "marked.txt")
    run_script("data", "prepare", tmp_path / "marked.txt", "--out", tmp_path / "data.npz")
    run_script("train", "--data", tmp_path / "data.npz", "--model", "sasrec", "--out", tmp_path / "m.pt")
    result = json.loads(run_script("verify", "--key", run / f"{scheme}.key", "--model", tmp_path / "m.pt", "--json"))
    assert result["verdict"] == "watermarked"


@pytest.mark.parametrize(
    ("create_id", "pattern"),
    [
        (lambda n, generator: str(n), r"[1-9]\d\d"),
        (lambda n, generator: f"user-{n:05}", r"user-\d{5}"),
        (lambda n, generator: str(generator.randrange(10**8, 10**9)), r"\d{9}"),
        (lambda n, generator: f"A{generator.randbytes(4).hex()}-x", r"A[0-9a-f]{8}-x"),
    ],
)
def test_generated_user_ids_match_log_pattern(create_id, pattern):
    generator = random.Random(0)
    used = {create_id(n, generator) for n in range(300)}
    for _, name in zip(range(200), injected_users.generate_user_ids(used, generator), strict=False):
        assert re.fullmatch(pattern, name) and name not in used
        used.add(name)
