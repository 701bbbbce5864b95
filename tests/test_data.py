"""Logs, sequence files and presets."""

import gzip
import hashlib
import json
import random
import shlex
import zipfile
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import create_official_file, create_zip, run_script

import data
from aowkit.logs import presets, text_file
from aowkit.logs.dataset import Dataset

NAMES = {
    "user": ["user_id", "userId", "USER", "user_id:token", "User ID"],
    "item": ["item_id", "movieId", "Item", "item_id:token"],
    "rating": ["rating", "rating:float"],
    "time": ["timestamp", "DateTime", "timestamp:float"],
}
TIMES = [
    str,
    lambda timestamp: f"{timestamp}000",
    lambda timestamp: f"{timestamp}.0",
    lambda timestamp: datetime.fromtimestamp(timestamp, UTC).isoformat(),
    lambda timestamp: datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S"),
]


def read_log(tmp_path, content, *flags, name="log.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    run_script("data", "prepare", tmp_path / name, "--out", tmp_path / "data.npz", "--min-count", 1, *flags)
    return dict(Dataset.load(tmp_path / "data.npz").iter_histories())


def generate_events(generator):
    items = ["0", "7", "007", "a b", "é", "x,y", "=1", "NaN"]
    return [
        {
            "user": f"u{generator.randrange(9)}",
            "item": generator.choice(items),
            "rating": "4.5",
            "time": 10**9 + 3600 * generator.randrange(9),
        }
        for _ in range(60)
    ]


def serialize_in_random_dialect(events, generator):
    """The events as one of the many files that people save: its name and bytes."""
    header, delimiter, spell = (
        generator.random() < 0.7,
        generator.choice([",", ";", "\t", "::"]),
        generator.choice(TIMES),
    )
    columns = generator.sample(list(NAMES), 4) if header else list(NAMES)
    rows = [[spell(event[column]) if column == "time" else event[column] for column in columns] for event in events]
    rows = [[generator.choice(NAMES[column]) for column in columns]] * header + rows
    quoted, pad = generator.random() < 0.3, generator.choice(["", "", " "])
    lines = [delimiter.join(pad + (f'"{c}"' if quoted or delimiter in c else c) + pad for c in row) for row in rows]
    for blank in generator.sample(["", "  ", delimiter * 3], generator.randrange(4)):
        lines.insert(generator.randrange(len(lines) + 1), blank)
    title = ["Export of clicks, March"] * (header and generator.random() < 0.3)
    ending = generator.choice(["\n", "\r\n", "\r"])
    content = (ending.join(title + lines) + generator.choice(["", ending])).encode(
        generator.choice(["utf-8", "utf-8-sig"])
    )
    return generator.choice(
        [("log.csv", content), ("log.csv.gz", gzip.compress(content)), ("log.zip", create_zip({"l": content}))]
    )


@pytest.mark.parametrize("seed", range(150))
def test_reader_gives_same_sequences_for_any_file_dialect(seed, tmp_path, monkeypatch):
    generator, expected = random.Random(seed), {}
    monkeypatch.setattr(text_file, "CHUNK_BYTES", generator.choice([7, 4096]))
    events = generate_events(generator)
    for event in sorted(events, key=lambda event: event["time"]):
        expected.setdefault(event["user"], []).append(event["item"])
    name, content = serialize_in_random_dialect(events, generator)
    assert read_log(tmp_path, content, name=name) == expected


def test_reader_raises_input_error_on_corrupted_files(tmp_path):
    generator, refused = random.Random(0), 0
    for _ in range(300):
        name, content = serialize_in_random_dialect(generate_events(generator), generator)
        at = generator.choice([generator.randrange(40), generator.randrange(len(content))])
        junk = generator.choice([b'"', b",", b"\n", b"\0", b"\xff", b"", b";;"])
        try:
            assert read_log(
                tmp_path, content[:at] + junk + content[at + generator.choice([0, 1, 9, 10**6]) :], name=name
            )
        except ValueError as error:
            assert name in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (
            "user,item,date\nu,b,02/01/2024\nu,a,01/02/2024\n",
            r"line 2.*day or the month.*--time-format",
            "--time-format %m/%d/%Y",
        ),
        ("u b 5 1000000002\nu a 5 1000000001\n", "could be a log or a sequence file.*--format", "--format log"),
        ("user,item,note\nu,a,x\nu,b,é\n".encode("cp1252"), "line 3.*--encoding", "--encoding cp1252"),
        ("user,item\nu,a\nu,b\n".encode("utf-16"), "line 1.*--encoding", "--encoding utf-16"),
        ("who,what,time\nu,b,2\nu,a,1\n", "line 1.*--user-column", "--user-column who --item-column 2"),
        ("user,item,when\nu,b,2024-02-01\nu,a,2024-01-01\n", "--time-column 3", "--time-column when"),
        ("user,item,date,time\nu,b,2,1\nu,a,1,2\n", "could both be the time", "--time-column date"),
        ("u,a,17\nu,b,12\n", "is column 3 the time", "--time-column none"),
        ("user,item,position\nu,b,2\nu,a,1\n", "is column 3 the time", "--time-column position"),
        ("user,asin,parent_asin\nu,a1,a\nu,b1,b\n", "--item-column parent_asin", "--item-column parent_asin"),
        (
            '{"user": "u", "cart": {"sku": "a"}}\n{"user": "u", "cart": {"sku": "b"}}\n',
            "no item column.*cart.sku",
            "--item-column cart.sku",
        ),
        (
            '{"user": "u", "events": [{"aid": "b", "ts": 1700000002}, {"aid": "a", "ts": 1700000001}]}\n',
            "no item column.*events.aid",
            "--item-column events.aid --time-column events.ts",
        ),
        ("user|item\nu|a\nu|b\n", "--delimiter", "--delimiter |"),
        (
            "u,2024-01-02T09:00Z,b\nu,2024-01-01T09:00Z,a\n",
            "--item-column 3 --time-column 2",
            "--item-column 3 --time-column 2",
        ),
        ("u,1700000002,b\nu,1700000001,a\n", "column 2 looks like the time", "--item-column 3 --time-column 2"),
        (
            "user,item,date,time_ms\nu,b,20240101,1704100000002\nu,a,20240101,1704100000001\n",
            "Pass --time-column time_ms",
            "--time-column time_ms",
        ),
        (
            "user,item,time,seen_at\nu,b,5,2024-01-02T09:00\nu,a,90,2024-01-01T09:00\n",
            "Pass --time-column seen_at",
            "--time-column seen_at",
        ),
        (
            "user,item,day,month,year\nu,b,1,10,2024\nu,a,20,9,2024\n",
            r"Pass --time-column year\+month\+day",
            "--time-column year+month+day",
        ),
        (
            "user,item,date,time\nu,b,2024-01-01,10:00\nu,a,2024-01-01,09:00\n",
            r"Pass --time-column date\+time",
            "--time-column date+time",
        ),
        ("user,item\nu,a\n,c\nu,b\n", "line 3.*--drop-incomplete", "--drop-incomplete"),
        ("user,item,time\nu,a,1\nu,c,NA\nu,b,2\n", "line 3.*--drop-incomplete", "--drop-incomplete"),
        ("user,item\nu,a\nu,b\n" + "NA,c\n" * 5, "'NA' has 5 of 7 rows.*--na-ids drop", "--na-ids drop"),
    ],
)
def test_ambiguity_error_names_the_flag_that_resolves_it(content, message, flags, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path, content)
    assert read_log(tmp_path, content, *flags.split()) == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("u,c", "2 cells"),
        ("u,c,1000000003,9", "4 cells"),
        (",c,1000000003", "empty"),
        ("u,c,", "empty.*--drop-incomplete"),
        ("u,c,soon", "not a plain number"),
        ("u,c,inf", "unit"),
        ("u,c,1000000003000", "seconds or milliseconds"),
        ("u,c,1.00001E+09", "spreadsheet"),
        ('u,"c,1000000003', "quote"),
    ],
)
def test_malformed_row_is_reported_and_old_output_is_kept(row, message, tmp_path):
    clean = "user,item,time\nu,a,1000000001\n\nu,b,1000000002\n"
    before = read_log(tmp_path, clean)
    with pytest.raises(ValueError, match=f"line 5.*{message}"):
        read_log(tmp_path, clean + row)
    assert dict(Dataset.load(tmp_path / "data.npz").iter_histories()) == before


@pytest.mark.parametrize(
    "content", ["u,a\nu,b\n", "u,a,5\nu,b,1\n", "u,b,1,20\nu,a,5,10\n", "u,b,2024/02/01\nu,a,2024/01/01\n"]
)
def test_reader_infers_columns_without_header(content, tmp_path):
    assert read_log(tmp_path, content) == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    "content",
    [
        "user,item\nu,a\nuser,item\n\ufeffuser,item\nu,b\n",
        'user\titem\ttitle\nu\ta\t"slow" song\nu\tb\tx\n',
        'user\titem\ttitle\nu\ta\t"Untitled\nu\tb\tMix 12"\n',
        'user\titem\ttitle\nu\ta\t"two\nlines"\nu\tb\t"a\ttab"\n',
        'user,item,title\nu,a,"two\nlines, ""quoted"""\nu,b,x\n',
        '{"user": "u", "item": "b", "time": 2, "tags": [1]}\n\n{"time": 1, "item": "a", "user": "u"}\n',
    ],
)
def test_repeated_headers_quotes_and_json_lines_lose_no_row(content, tmp_path):
    assert read_log(tmp_path, content) == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", 'user,item,title\nu,a,"Untitled\nu,b,Mix 12"\n', "line 2: a quote"),
        ("log.csv", "user,item\nu,4.00640E+12\n", "spreadsheet or a float column has rounded an id"),
        ("log.csv", "user,item\nu,9007199254740994.0\nu,7.0\n", "has rounded an id"),
        ("log.csv", "user,item\nu,a\nv,b\n", "no user has two events"),
        ("log.csv", 'user,item\nu,"4,5,6"\nu,"7,8,9"\n', "several ids in each cell"),
        ("log.tsv", "user\titem\nu\tN1-0 N2-1\nu\tN4-1 N5-0\n", "several ids in each cell"),
        ("log.tsv", "user\titem\nu\tN1 N2 N3\nu\tN4 N5 N6\n", "several ids in each cell"),
        ("log.tsv", "user_id\titem_id_list:token_seq\titem_id\nu\ta\tb\nu\ta b\tc\n", "holds earlier items"),
        ("log.json", "{u'user': u'u', u'item': u'a'}\n", "Python dicts"),
        ("log.json", '{"user": 1, "item": {"code": 2}}\n', "item is an object"),
        ("log.json", '{"user": 1, "item": [1, 2], "time": [5]}\n', "line 1: its lists differ in length"),
        ("log.xlsx", create_zip({"xl/workbook.xml": ""}), "workbook"),
        ("log.json", json.dumps([{"user": 1, "item": 2}], indent=1), "JSON array"),
        ("log.json", '{"user": 1, "item": 2}\n{"user": 1,\n', "line 2"),
        ("log.parquet", "PAR1 cut short", "not a complete Parquet"),
    ],
)
def test_reader_raises_with_cause_when_format_is_unsupported(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path, content, name=name)


def read_parquet(tmp_path, *flags, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "source", compression="zstd")
    return read_log(tmp_path, (tmp_path / "source").read_bytes(), *flags)


def test_reader_detects_dates_with_weekday(tmp_path):
    log = "user,item,added\nu,b,Tue Mar 07 10:38:01 -0700 2023\nu,a,Sun Mar 05 16:00:26 -0700 2023\n"
    time_format = "--time-format", "%a %b %d %H:%M:%S %z %Y"
    with pytest.raises(ValueError, match="is column 3 the time"):
        read_log(tmp_path, log, *time_format)
    assert read_log(tmp_path, log, *time_format, "--time-column", "added") == {"u": ["a", "b"]}
    with pytest.raises(ValueError, match="--time-format needs a time column"):
        read_log(tmp_path, "user,item\nu,a\nu,b\n", *time_format)


@pytest.mark.parametrize(
    "items",
    [[6.0, 12.0], [b"6", b"12"], [Decimal("6.00"), Decimal("12.00")], pyarrow.array(["6", "12"]).dictionary_encode()],
)
@pytest.mark.parametrize(
    "data_type", [pyarrow.timestamp("ns"), pyarrow.timestamp("ns", "Asia/Tokyo"), pyarrow.duration("ns")]
)
def test_reader_converts_parquet_types(items, data_type, tmp_path):
    times = pyarrow.array([10**18 + 1, 7]).cast(data_type)
    assert read_parquet(tmp_path, user_id=[7, 7], item_id=items, timestamp=times) == {"7": ["12", "6"]}


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_reader_raises_when_parquet_id_is_missing(missing, tmp_path):
    columns = {"user": [7.0, 7.0, missing], "item": ["a", "b", "c"]}
    with pytest.raises(ValueError, match=r"row 3.*--drop-incomplete"):
        read_parquet(tmp_path, **columns)
    assert read_parquet(tmp_path, "--drop-incomplete", **columns) == {"7": ["a", "b"]}


def test_reader_explodes_parquet_lists_and_structs(tmp_path):
    expected = {"1": ["a", "b"], "3": ["c"]}
    assert (
        read_parquet(tmp_path, uid=[1, 2, 3], item=[["b", "a"], [], ["c"]], ts=[[9, 5], [], [1]], tags=[[1], [], []])
        == expected
    )
    data_type = pyarrow.list_(pyarrow.struct({"sku": pyarrow.binary(), "at": pyarrow.timestamp("ns")}))
    events = pyarrow.array(
        [[{"sku": b"b", "at": 10**18 + 1}, {"sku": b"a", "at": 7}], [{"sku": b"c", "at": 1}]], data_type
    )
    assert read_parquet(tmp_path, "--item-column", "e.sku", "--time-column", "e.at", uid=[1, 3], e=events) == expected


@pytest.mark.parametrize("items", [np.float32([2**24, 5]), [2.0**53, 5.0], [[2.0**60], [5.0]]])
def test_reader_raises_when_float_ids_are_inexact(items, tmp_path):
    with pytest.raises(ValueError, match="too large to be exact"):
        read_parquet(tmp_path, user=[1, 1], item=items)


@pytest.mark.parametrize(("rows", "length"), [(1, 10**8), (10**5, 10**4)])
def test_reader_raises_when_parquet_exceeds_size_limit(rows, length, tmp_path):
    items = pyarrow.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * length])
    pyarrow.parquet.write_table(
        pyarrow.table({"user": [1] * rows, "item": items}), tmp_path / "log", compression="zstd", store_schema=False
    )
    with pytest.raises(ValueError, match="limit on uncompressed size"):
        run_script("data", "prepare", tmp_path / "log", "--out", tmp_path / "data.npz")


def test_reader_reads_parquet_parts_in_order(tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/_SUCCESS").touch()
    for part in range(12):
        pyarrow.parquet.write_table(
            pyarrow.table({"user": ["u"], "item": [part]}), tmp_path / f"log/part.{part}.parquet"
        )
    run_script("data", "prepare", tmp_path / "log", "--min-count", 1, "--out", tmp_path / "data.npz")
    assert run_script("data", "show", tmp_path / "data.npz").split() == ["u", *map(str, range(12))]


def test_reader_logs_first_row(tmp_path, capsys):
    read_log(tmp_path, "B07,ann,5.0,1650000000\nB07,bob,5.0,1650000001\n")
    assert "user 'B07', item 'ann' and time '1650000000'" in capsys.readouterr().err


def test_reader_strips_decimal_point_only_in_integer_columns(tmp_path):
    assert read_log(tmp_path, "user,item\n1.0,6.0\n1,7\n") == {"1": ["6", "7"]}
    assert read_log(tmp_path, "user,item\nu,6.0\nu,6.1\n") == {"u": ["6.0", "6.1"]}


def test_reader_raises_when_descending_file_has_ties(tmp_path):
    log = "user,item,date\nu,c,2024-01-02\nu,b,2024-01-01\nu,a,2024-01-01\n"
    with pytest.raises(ValueError, match=r"newest first.*--ties reverse"):
        read_log(tmp_path, log)
    assert read_log(tmp_path, log, "--ties", "reverse") == {"u": ["a", "b", "c"]}
    assert read_log(tmp_path, log, "--ties", "file") == {"u": ["b", "a", "c"]}


def test_repeated_events_are_reported_and_can_be_merged_or_filtered(tmp_path, capsys):
    log = "user,item,event\nu,a,view\nu,a,buy\nu,b,view\nu,c,view\nu,c,cart\nu,a,view\n"
    assert len(read_log(tmp_path, log)["u"]) == 6 and "33% of the rows repeat" in capsys.readouterr().err
    assert read_log(tmp_path, log, "--merge-repeats") == {"u": ["a", "b", "c", "a"]}
    assert read_log(tmp_path, log, "--keep", "event=cart,buy") == {"u": ["a", "c"]}


@pytest.mark.parametrize("change", [{"lengths": [10**12]}, {"events": [0, 10**9]}, {"events": np.zeros(10**7, int)}])
def test_load_raises_when_dataset_is_inconsistent(change, tmp_path):
    read_log(tmp_path, "user,item\nu,a\nu,b\n")
    np.savez_compressed(tmp_path / "bad.npz", **{**np.load(tmp_path / "data.npz"), **change})
    with pytest.raises(ValueError, match="damaged"):
        Dataset.load(tmp_path / "bad.npz")


def test_filter_is_one_pass_and_reports_dropped_rows(tmp_path, capsys):
    log = "user,item\nu,a\nu,b\nv,b\nv,rare\nw,a\nw,a\n"
    assert read_log(tmp_path, log, "--min-count", 2) == {"u": ["a", "b"], "w": ["a", "a"]}
    assert "dropped 1 for items with under 2 rows, then 1 for users" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"left nothing.*--min-count"):
        read_log(tmp_path, log, "--min-count", 5)


def test_reader_raises_when_line_or_file_exceeds_limit(tmp_path):
    with pytest.raises(ValueError, match=r"line 2.*limit"):
        read_log(tmp_path, "user,item\n" + "x" * 3 * text_file.MAX_LINE_LENGTH)
    bomb = b"user,item\n" + (b"u," + b"i" * 10**4 + b"\n") * 5000
    for name, content in (("log.gz", gzip.compress(bomb)), ("log.zip", create_zip({"log": bomb}))):
        with pytest.raises(ValueError, match="limit on uncompressed size"):
            read_log(tmp_path, content, name=name)


def test_show_round_trips_and_sequence_files_are_not_filtered(tmp_path):
    text = 'ann 007 7 "a b" 0\nbob 7\n'
    (tmp_path / "s.txt").write_text(text)
    run_script("data", "prepare", tmp_path / "s.txt", "--out", tmp_path / "d")
    assert run_script("data", "show", tmp_path / "d") == text
    with pytest.raises(ValueError, match="not a prepared dataset"):
        Dataset.load(tmp_path / "s.txt")


def create_small_file(name):
    """Five users who each have items 10, 9, 3, 2 and 1, the first two at the same, later, time."""
    rows = [(user, item, 5, 10**9 + 86400 * (item > 5)) for user in range(1, 6) for item in (10, 9, 3, 2, 1)]
    return create_official_file(name, rows)


def host_preset(name, start_server, monkeypatch, content, **response_options):
    preset, requests = presets.PRESETS[name], []
    url = start_server(lambda request: requests.append(request.respond(content, **response_options)))
    md5 = preset.md5 and hashlib.md5(content).hexdigest()
    monkeypatch.setitem(presets.PRESETS, name, replace(preset, url=f"{url}/{preset.filename}", md5=md5))
    return requests


@pytest.mark.parametrize("name", presets.PRESETS)
def test_preset_downloads_once_and_orders_ties_by_id(name, start_server, monkeypatch, tmp_path):
    requests, flags = (
        host_preset(name, start_server, monkeypatch, create_small_file(name)),
        ("--data-dir", tmp_path, "--out", tmp_path / "d"),
    )
    for _ in range(2):
        run_script("data", "prepare", name, *flags)
    expected = ["1", "2", "3", *(["9", "10"] if name.startswith("ml") else ["10", "9"])]
    assert [history for _, history in Dataset.load(tmp_path / "d").iter_histories()] == [expected] * 5
    (tmp_path / f"{name}.txt").write_text("u 1 2\n")
    assert "1 users, 2 items" in run_script("data", "prepare", name, *flags) and len(requests) == 1


def test_locate_downloads_only_with_flag(start_server, monkeypatch, tmp_path):
    requests = host_preset("ml-1m", start_server, monkeypatch, create_small_file("ml-1m"))
    command = "data", "locate", "synthetic", "ml-1m", "--data-dir", tmp_path
    assert run_script(*command) == "" and not requests
    assert run_script(*command, "--download") == run_script(*command) == f"{tmp_path}/ml-1m.zip\n"


@pytest.mark.parametrize(
    "response_options",
    [{"status": 404}, {"Content_Length": 10**6}, {"Content_Length": 9}, {"Content_Type": "text/html"}],
)
def test_download_error_names_destination_path(response_options, start_server, monkeypatch, tmp_path):
    host_preset("ml-1m", start_server, monkeypatch, create_small_file("ml-1m"), **response_options)
    with pytest.raises(ValueError, match=f"save it as {tmp_path}/ml-1m.zip"):
        run_script("data", "prepare", "ml-1m", "--data-dir", tmp_path, "--out", tmp_path / "d")
    assert not list(tmp_path.iterdir())


SEQUENCES = {"1": ["11", "12", "13"], "2": ["12", "13", "11", "14"], "3": ["14", "12"]}


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_sequence_file_is_read_with_the_flags_that_its_error_names(delimiter, tmp_path):
    content = "".join(delimiter.join([user, *items]) + "\n" for user, items in SEQUENCES.items())
    with pytest.raises(ValueError, match="pass --format sequences") as error:
        read_log(tmp_path, content, "--time-column", "none")
    flags = shlex.split(str(error.value).rpartition("pass ")[2])
    assert read_log(tmp_path, content, *flags) == SEQUENCES


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("1 1, 2, 3\n2 4, 5\n", "--format sequences", "both spaces and punctuation"),
        ("1 1, 2, 3\n2 4, 5\n", "--format sequences --delimiter ,", "both spaces and punctuation"),
        ("user_id item_ids\n1 1 2 3 4 5\n2 4 5\n", "", "the header 'user_id item_ids'"),
        ("session clicks\n1 1 2 3 4 5\n2 4 5\n", "", "the header 'session clicks'"),
        ("1 2 3 4 5\n1 7 8\n", "", "start each with a unique id, such as its line number$"),
        ("11,12,13,14\n15,13,12,16\n", "", "all look like items"),
        ("11,12,13,14\n15,13,12,16\n", "--time-column none", "all look like items"),
        (json.dumps(SEQUENCES, indent=1), "", "one JSON document"),
        (json.dumps(SEQUENCES), "", "one JSON object with no user field"),
        ("user,asin,history\nu,a,\nu,b,a\n", "", "pass --item-column asin"),
    ],
)
def test_reader_raises_when_sequences_would_be_misread(content, flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path, content, *flags.split())


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("data/test.csv", "test.csv is not"),
    ],
)
def test_reader_raises_when_directory_is_not_plain_parquet(marker, message, tmp_path):
    for path in tmp_path / marker, tmp_path / "data/part.parquet":
        path.parent.mkdir(exist_ok=True)
        path.write_text("text")
    pyarrow.parquet.write_table(pyarrow.table({"user": [1, 1], "item": [1, 2]}), tmp_path / "data/part.parquet")
    for directory in tmp_path, tmp_path / "data":
        with pytest.raises(ValueError, match=message):
            run_script("data", "prepare", directory, "--min-count", 1, "--out", tmp_path / "_data.npz")


@pytest.mark.parametrize("method", ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_reader_names_a_damaged_zip_of_any_compression_method(method, tmp_path):
    if not hasattr(zipfile, method):
        pytest.skip("needs Python 3.14")
    with zipfile.ZipFile(tmp_path / "intact.zip", "w", getattr(zipfile, method)) as archive:
        archive.writestr("log", "user,item\n" + "".join(f"u,{index}\n" for index in range(999)))
    content = (tmp_path / "intact.zip").read_bytes()
    with pytest.raises(ValueError, match=r"log.zip is not a complete, readable .zip file"):
        read_log(tmp_path, content[:38] + b"\xff" * 20 + content[58:], name="log.zip")


@pytest.mark.parametrize(
    ("name", "filename", "item_count"),
    [("beauty", "Beauty.txt", 6), ("ml-20m", "ml-20m.txt", 5), ("ml-20m", "ml-20m.zip", 5)],
)
def test_preset_reads_user_item_pairs_in_file_order(name, filename, item_count, tmp_path):
    content = "".join(f"{user} {item}\n" for user in range(1, 6) for item in (9, 3, 10, 2, 1)) + "5 77\n"
    (tmp_path / filename).write_bytes(
        create_zip({"ml-20m.txt": content}) if filename.endswith("zip") else content.encode()
    )
    dataset = data.prepare(name, tmp_path)
    assert len(dataset.items) == item_count
    assert dict(dataset.iter_histories())["1"] == ["9", "3", "10", "2", "1"]


def test_preset_error_says_how_to_pass_the_flag_that_it_names(tmp_path):
    (tmp_path / "beauty.txt").write_bytes("é 1 2 3".encode("cp1252"))
    with pytest.raises(ValueError, match=r"--encoding.*name the file in its place: .*beauty.txt"):
        data.prepare("beauty", tmp_path)


def test_username_in_e_notation_is_text(tmp_path):
    reviews = [{"username": "1e+10", "product_id": item, "date": "2020-01-01"} for item in "12"]
    (tmp_path / "steam_reviews.json.gz").write_bytes(gzip.compress("\n".join(map(repr, reviews)).encode()))
    assert data.prepare("steam", tmp_path, min_count=1).users == ["1e+10"]
    assert list(read_log(tmp_path, "user,item\nann,a\nann,b\nbob,a\n1e+10,a\n")) == ["ann", "bob", "1e+10"]
