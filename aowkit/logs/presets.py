"""The public datasets: where they come from, and how the paper reads them."""

import ast
import contextlib
import hashlib
import http.client
import shlex
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path, PurePosixPath
from typing import Any

from aowkit import console, files
from aowkit.console import InputError
from aowkit.items import get_id_sort_key
from aowkit.logs import reader
from aowkit.logs.dataset import Dataset
from aowkit.logs.events import Event, EventLog, collect_events
from aowkit.logs.options import DEFAULT_MIN_COUNT, ReaderOptions
from aowkit.logs.table import SAMPLE_SIZE
from aowkit.logs.text_file import CHUNK_BYTES, TextFile

DOWNLOAD_TIMEOUT = 30  # seconds without a byte
MOVIELENS_URL = "https://files.grouplens.org/datasets/movielens"
AMAZON_URL = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"


@dataclass(frozen=True)
class Preset:
    url: str
    member: str | None = None  # the log inside a zip
    md5: str | None = None
    paper_counts: tuple[int, int] | None = None  # Table 1's users and items

    @property
    def filename(self) -> str:
        return PurePosixPath(self.url).name


PRESETS = {
    "ml-100k": Preset(f"{MOVIELENS_URL}/ml-100k.zip", "ml-100k/u.data", "0e33842e24a9c977be4e0107933c0723"),
    "ml-1m": Preset(
        f"{MOVIELENS_URL}/ml-1m.zip", "ml-1m/ratings.dat", "c4d9eecfca2ab87c1945afe126590906", (6040, 3416)
    ),
    "ml-20m": Preset(
        f"{MOVIELENS_URL}/ml-20m.zip", "ml-20m/ratings.csv", "cd245b17a1ae2cc31bb14903e1204af3", (138493, 18345)
    ),
    "beauty": Preset(f"{AMAZON_URL}/ratings_Beauty.csv", paper_counts=(40226, 54542)),
    "steam": Preset("https://cseweb.ucsd.edu/~wckang/steam_reviews.json.gz", paper_counts=(334542, 13046)),
}


def find_local_file(name: str, directory: Path) -> Path | None:
    """NAME.txt, the official download, or the log extracted from it."""
    filenames = [f"{name}.txt", f"{name.capitalize()}.txt"]  # SASRec publishes Beauty.txt and Steam.txt
    if preset := PRESETS.get(name):
        filenames.append(preset.filename)
        if preset.member:
            filenames += [preset.member, PurePosixPath(preset.member).name]
    return next((directory / filename for filename in filenames if (directory / filename).is_file()), None)


def download_preset(name: str, directory: Path) -> Path:
    preset = PRESETS[name]
    path = directory / preset.filename
    checksum = hashlib.md5(usedforsecurity=False)
    received_bytes = 0
    console.log_message(f"downloading {preset.url}")
    try:
        with urllib.request.urlopen(preset.url, timeout=DOWNLOAD_TIMEOUT) as response, files.open_atomic(path) as file:
            expected_bytes = response.length
            with console.create_progress_bar(preset.filename, expected_bytes, "B") as progress_bar:
                while chunk := response.read(CHUNK_BYTES):
                    received_bytes += file.write(chunk)
                    checksum.update(chunk)
                    progress_bar.update(len(chunk))
            if expected_bytes not in (None, received_bytes):
                raise OSError(f"the transfer stopped at {received_bytes:,} of {expected_bytes:,} bytes")
            if preset.md5 not in (None, checksum.hexdigest()):
                raise OSError(f"its MD5 checksum is {checksum.hexdigest()}, not {preset.md5}")
            if response.headers.get_content_type() == "text/html":
                raise OSError("the server sent a web page")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"could not download {preset.url}: {error}. Fetch it yourself and save it as {path}") from None
    return path


def resolve_source(name: str, directory: Path, may_download: bool) -> Path | None:
    """The file behind a dataset's name. Synthetic data has none, nor has a preset that is yet to be downloaded."""
    if name == "synthetic":
        return None
    if name in PRESETS:
        return find_local_file(name, directory) or (download_preset(name, directory) if may_download else None)
    path = Path(name) if Path(name).exists() else find_local_file(name, directory)
    if path is None:
        raise InputError(f"{name} is not a file, and not one of {', '.join(PRESETS)} or synthetic")
    return path


def iter_steam_events(file: TextFile) -> Iterator[Event]:
    """Each line is a Python 2 dict literal, not JSON."""
    for line_number, line in enumerate(file.iter_lines(), 1):
        try:
            if line.strip():
                review = ast.literal_eval(line)
                day = date.fromisoformat(review["date"]).toordinal()
                yield str(review["username"]), str(review["product_id"]), day, None
        except (ValueError, SyntaxError, KeyError, TypeError):
            raise InputError(
                f"{file.path}, line {line_number}: not a review with username, product_id and date"
            ) from None


def read_text_file(name: str, file: TextFile) -> tuple[EventLog, int]:
    """A sequence file, or "user item" pairs in time order. Returns the log and its default `min_count`."""
    field_counts = {len(line.split()) for line in file.read_first_lines(SAMPLE_SIZE) if line.strip()}
    if field_counts != {2}:
        return reader.read_sequence_file(file), 1
    # BERT4Rec's ML-20M is unfiltered. Its Beauty is already filtered, and a second pass would change it.
    min_count = DEFAULT_MIN_COUNT if name.startswith("ml-") else 1
    return reader.read_interaction_log(file, ReaderOptions(delimiter="space")), min_count


def read_official_file(name: str, file: TextFile) -> EventLog:
    if name == "steam":
        return collect_events(iter_steam_events(file), file.path)
    return reader.read_interaction_log(file, ReaderOptions(ties="file"))


def find_zip_member(name: str, path: Path) -> str | None:
    """BERT4Rec's ml-20m.zip has the official file's name, and holds ml-20m.txt."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if PurePosixPath(member).name == f"{name}.txt":
                return member
    return PRESETS[name].member


def read_preset(name: str, path: Path, min_count: int | None, merge_repeats: bool = False) -> Dataset:
    """The authors' order: by time, then by item id, with MovieLens ids as numbers. NAME.txt keeps its own order."""
    file = TextFile(path, member=find_zip_member(name, path))
    tie_key: Callable[[str], Any] | None = None
    try:
        if path.suffix == ".txt" or str(file.member).endswith(".txt"):
            log, default_min_count = read_text_file(name, file)
        else:
            log = read_official_file(name, file)
            default_min_count = DEFAULT_MIN_COUNT
            tie_key = get_id_sort_key if name.startswith("ml-") else str
    except InputError as error:
        if " --" not in str(error):
            raise
        advice = f"The preset {name} takes no reader flags, so name the file in its place: {shlex.quote(str(path))}"
        raise InputError(f"{error}. {advice}") from None
    log = reader.sort_events(log, merge_repeats, tie_key)
    dataset = reader.filter_events(log, name, min_count or default_min_count)

    expected_counts = PRESETS[name].paper_counts
    actual_counts = len(dataset.users), len(dataset.items)
    if expected_counts not in (None, actual_counts):
        console.log_message(
            f"warning: this is not the paper's {name}: {actual_counts} users and items, "
            f"where Table 1 has {expected_counts}"
        )
    return dataset
