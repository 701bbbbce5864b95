"""Times in a log, as seconds since 1970. A time without a zone is taken as UTC."""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from aowkit.console import InputError

NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}:\d\d|\d{1,2}[- ][A-Za-z]{3,9},?[- ]\d|[A-Za-z]{3,9} \d{1,2},? \d{4}"
    r"|(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? .*\d{4}"
)
COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\.0)?")  # 20220415
ISO_DATE = re.compile(r"(19|20)\d\d-[01]\d-[0-3]\d($|[ T])")
UNIX_TIME = re.compile(r"(9\d{8}|1\d{9})(\d{3})?(\.\d+)?")  # 1998 to 2033, in seconds or milliseconds
YEAR_FIRST_DATE = re.compile(r"^(\d{4})[-/ ](\d\d?)[-/ ](\d\d?)\b")
MIN_TIMESTAMP = 1e8  # 1973; smaller numbers are as often ratings, ids or positions
MAX_TIMESTAMP = 1e11  # the year 5138; a larger number is in a finer unit
UNITS_PER_SECOND = (1.0, 1e3, 1e6, 1e9)
MIN_MANTISSA_LENGTH = 11  # characters that a time in E notation needs to keep its seconds
MAX_CACHED_DATES = 2**16

TimeParser = Callable[[str], float]


def is_majority(predicate: Callable[[str], object], cells: Sequence[str]) -> bool:
    """A few malformed cells do not decide what a column is; they are reported later, by line."""
    return len(list(filter(predicate, cells))) > len(cells) / 2


def is_timestamp(cell: str) -> bool:
    """Whether it gives both a date and a time of day."""
    if NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".")) >= MIN_TIMESTAMP
    return bool(DATE.match(cell) and re.search(r".[ T]\d\d?:\d\d", cell))


def looks_like_time(cell: str) -> bool:
    return bool(is_timestamp(cell) or DATE.match(cell) or COMPACT_DATE.fullmatch(cell))


def create_unix_time_parser(sample: Sequence[str]) -> TimeParser:
    """For seconds, milliseconds or finer; the sample's median tells which."""
    median = statistics.median_high(float(cell.replace(",", ".")) for cell in sample if NUMBER.fullmatch(cell))
    unit = next((unit for unit in UNITS_PER_SECOND if median < MAX_TIMESTAMP * unit), UNITS_PER_SECOND[-1])
    max_value = MAX_TIMESTAMP * unit
    min_value = max_value / 1000 if unit > 1 else -MAX_TIMESTAMP

    def parse_unix_time(cell: str) -> float:
        try:
            value = float(cell)
        except ValueError:
            if not re.fullmatch(r"\d{4,}(,\d+)?", cell.strip()):  # a decimal comma, never a thousands separator
                raise InputError(f"the time {cell!r} is not a plain number like the others; fix the row") from None
            value = float(cell.replace(",", "."))
        if not min_value <= value < max_value and value != 0:
            raise InputError(f"the time {cell!r} is not in the others' unit (seconds or milliseconds); fix the row")
        if "E" in cell and cell.index("E") < MIN_MANTISSA_LENGTH:
            raise InputError(f"a spreadsheet has rounded the time to {cell!r}; export that column as whole numbers")
        return value / unit

    return parse_unix_time


def parse_datetime(cell: str, time_format: str | None) -> datetime:
    cell = cell.strip()
    try:
        if time_format:
            return datetime.strptime(cell, time_format)
        padded = YEAR_FIRST_DATE.sub(lambda date: f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}", cell)
        return datetime.fromisoformat(padded.replace(" UTC", "Z"))
    except (ValueError, re.error):
        if time_format:
            raise InputError(f"the time {cell!r} does not match --time-format {time_format!r}") from None
        cause = "may put the day or the month first" if re.match(r"\d\d?[-/.]\d", cell) else "is not an ISO date"
        raise InputError(f"the time {cell!r} {cause}; pass --time-format, such as '%d/%m/%Y %H:%M'") from None


def create_date_parser(first_cell: str, time_format: str | None) -> TimeParser:
    first_has_zone = functools.cache(lambda: parse_datetime(first_cell, time_format).tzinfo is not None)

    @functools.lru_cache(MAX_CACHED_DATES)
    def parse_date(cell: str) -> float:
        parsed = parse_datetime(cell, time_format)
        if (parsed.tzinfo is not None) != first_has_zone():
            raise InputError(f"the time {cell!r} and the first, {first_cell!r}, are incomparable: only one has a zone")
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()

    return parse_date


def create_time_parser(sample: Sequence[str], time_format: str | None) -> TimeParser:
    """For a column that begins with `sample`. The parser raises InputError on an ambiguous or malformed time."""
    if not time_format and is_majority(NUMBER.fullmatch, sample):
        return create_unix_time_parser(sample)
    return create_date_parser(sample[0] if sample else "", time_format)
