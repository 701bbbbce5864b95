"""Which of a log's columns hold the user, the item and the time. Where two readings are plausible, it refuses."""

import re
import shlex
from dataclasses import dataclass

from aowkit.console import InputError
from aowkit.logs import delimited, records, times
from aowkit.logs.options import ReaderOptions
from aowkit.logs.table import JSON_LINES_ADVICE, Table, detect_format
from aowkit.logs.text_file import TextFile
from aowkit.logs.times import is_majority

COLUMN_NAMES = {  # by role, in normalized form
    "user": "user userid uid username customer customerid reviewerid visitorid memberid clientid accountid",
    "item": "item itemid iid movie movieid product productid asin sku articleid trackid songid bookid gameid videoid",
    "time": "timestamp time datetime date ts unixtime unixreviewtime eventtime eventtimestamp createdat timestampms",
}
CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute", "second")
ORDERING_NAME = re.compile(r"date|position|order$|^(pos|step|seq|seqno|sequence)$")
HISTORY_NAME = re.compile(r"history|^hist(item|movie|$)|(item|movie|product)(id)?s?(list|seq)|prev(ious)?items")
ID_PATTERN = r"[A-Za-z]*\d[\w-]*"
JOINED_IDS = re.compile(
    r"\[[^,]*,.*\]|\{[^:]*:.*\}"  # a JSON list or object
    r"|([A-Za-z]*)\d[\w-]* \1\d[\w-]*"  # two ids with a space
    rf"|(?!\d\d?\d?(,\d\d\d)+$)({ID_PATTERN}[ ,;|]+){{2,}}{ID_PATTERN}"  # three or more, but not a number's thousands
)
RATING = re.compile(r"[0-5]([.,]\d+)?")


@dataclass(frozen=True)
class Layout:
    table: Table
    user_column: int
    item_column: int
    time_columns: tuple[int, ...]  # together they give the time; none for file order
    parse_time: times.TimeParser
    kept_values: dict[int, set[str]]  # a row counts only if each of these columns has one of its values


def normalize_name(name: str) -> str:
    """A column's name without case, punctuation or RecBole's type."""
    return re.sub(r":(token|float)$|[\W_]", "", name.lower())


def find_named_columns(header: list[str], role: str, requested: str | None = None) -> list[int]:
    names = list(map(normalize_name, header))
    if requested and not requested.isdecimal():
        return [column for column, name in enumerate(names) if name == normalize_name(requested)]
    known_names = COLUMN_NAMES.get(role, "").split()  # a variant's parent, as in parent_asin, may be the item too
    return [column for column, name in enumerate(names) if name.removeprefix("parent") in known_names]


def format_column_argument(table: Table, column: int) -> str:
    """The column as a flag would name it."""
    names = [normalize_name(name) for name in table.header or ()]
    if table.header and names[column] and names.count(names[column]) == 1:
        return shlex.quote(table.header[column])
    return str(column + 1)


def create_layout_error(table: Table, message: str) -> InputError:
    line_number, cells = table.sample[0]
    first_row = dict(zip(table.header, cells, strict=True)) if table.header else cells
    location = table.format_location(table.header_line_number or line_number)
    return InputError(f"{location}: {message}. The first row reads {first_row!r:.300}")


def find_column(table: Table, role: str, requested: str | None, flag: str | None = None) -> int:
    flag = flag or f"--{role}-column"
    if requested and requested.isdecimal():
        if not 1 <= int(requested) <= table.column_count:
            raise create_layout_error(table, f"{flag} {requested} is outside the {table.column_count} columns")
        return int(requested) - 1
    matches = find_named_columns(table.header or [], role, requested)
    if len(matches) > 1:
        choices = " or ".join(f"{flag} {format_column_argument(table, column)}" for column in matches)
        message = f"columns {matches[0] + 1} and {matches[1] + 1} could both be the {role}; pass {choices}"
        raise create_layout_error(table, message)
    if not matches:
        raise create_layout_error(table, f"there is no {requested or role} column; pass {flag} with a name or a number")
    return matches[0]


def is_rating_column(table: Table, column: int) -> bool:
    return all(map(RATING.fullmatch, table.get_column_sample(column)))


def is_time_column(table: Table, column: int) -> bool:
    return is_majority(times.looks_like_time, table.get_column_sample(column))


def is_timestamp_column(table: Table, column: int) -> bool:
    return is_majority(times.is_timestamp, table.get_column_sample(column))


def find_id_column(table: Table, role: str, requested: str | None, default_column: int) -> int:
    """Without a header or a flag it is `default_column`, unless that looks like the time."""
    is_named = bool(table.header or requested)
    column = find_column(table, role, requested) if is_named else default_column
    cells = table.get_column_sample(column)
    has_ratings = table.column_count > 2 and is_rating_column(table, 2)
    may_be_time = is_majority(times.DATE.match, cells) or (
        not has_ratings and is_majority(times.UNIX_TIME.fullmatch, cells)
    )
    if is_majority(times.ISO_DATE.match, cells) or (may_be_time and not is_named):
        user, item, *_ = [other + 1 for other in range(max(3, table.column_count)) if other != column]
        flags = f"--user-column {user} --item-column {item} --time-column {column + 1}"
        message = f"column {column + 1} looks like the time, not the {role}; name all three, as {flags}"
        raise create_layout_error(table, message)
    return column


def check_one_event_per_row(table: Table, item_column: int, is_item_requested: bool) -> None:
    """Delimited text has no lists, so a cell that holds several items cannot be read."""
    advice = "save it with a row for each event, or as a sequence file"
    if table.file_format == "delimited" and is_majority(JOINED_IDS.fullmatch, table.get_column_sample(item_column)):
        raise create_layout_error(table, f"column {item_column + 1} holds several ids in each cell; {advice}")
    for column, name in enumerate(table.header or ()):
        if column != item_column and not is_item_requested and HISTORY_NAME.search(normalize_name(name)):
            raise create_layout_error(
                table,
                f"{name} holds earlier items, which would be lost. If each of them also has its own row, "
                f"pass --item-column {format_column_argument(table, item_column)}; otherwise {advice}",
            )


def check_rows_are_not_sequences(table: Table, item_column: int, other_columns: list[int]) -> None:
    """Sequences of equal length, with no header, look like a log with further columns."""

    def get_id_patterns(column: int) -> set[str]:
        return {re.sub(r"\d+", "0", cell) for cell in table.get_column_sample(column)}

    def resembles_items(column: int) -> bool:
        shares_ids = is_majority(
            set(table.get_column_sample(item_column)).__contains__, table.get_column_sample(column)
        )
        has_id_pattern = len(other_columns) > 1 and get_id_patterns(column) <= get_id_patterns(item_column)
        return (
            (shares_ids or has_id_pattern) and not is_time_column(table, column) and not is_rating_column(table, column)
        )

    if other_columns and all(map(resembles_items, other_columns)):
        raise create_layout_error(
            table,
            f"columns {item_column + 1} to {table.column_count} all look like items, so each line may be a sequence. "
            f"If so, pass {delimited.get_sequence_flags(table.delimiter)} once each line starts with a user's id. "
            "If each line is one event, add a header that names the columns",
        )


def create_ambiguous_time_error(table: Table, candidates: list[int]) -> InputError:
    """The likeliest choice comes first: a timestamp column, or else columns that together give one."""
    if len(candidates) == 1:
        question = f"is column {candidates[0] + 1} the time?"
        choices = [str(candidates[0] + 1)]
    else:
        question = f"columns {candidates[0] + 1} and {candidates[1] + 1} could both be the time."
        timestamp_columns = [column for column in candidates if is_timestamp_column(table, column)]
        choices = [format_column_argument(table, column) for column in dict.fromkeys(timestamp_columns + candidates)]
        names = [normalize_name(name) for name in table.header or ()]
        for field_names in CALENDAR_FIELDS, ("date", "time"):
            field_columns = [names.index(name) for name in field_names if name in names]
            if len(field_columns) > 1 and not timestamp_columns:
                choices.insert(0, "+".join(format_column_argument(table, column) for column in field_columns))
    flags = " or ".join(f"--time-column {choice}" for choice in choices)
    return create_layout_error(table, f"{question} Pass {flags}, or --time-column none for file order")


def find_time_columns(table: Table, requested: str | None, other_columns: list[int]) -> tuple[int, ...]:
    if requested:
        return () if requested == "none" else tuple(find_column(table, "time", name) for name in requested.split("+"))
    candidates = [column for column in other_columns if is_time_column(table, column)]
    if table.header:
        names = list(map(normalize_name, table.header))
        named_columns = find_named_columns(table.header, "time")
        similarly_named = [
            column for column in other_columns if names[column] in CALENDAR_FIELDS or "time" in names[column]
        ]
        candidates = sorted({*named_columns, *candidates, *similarly_named})
        candidates = candidates or [column for column in other_columns if ORDERING_NAME.search(names[column])]
        if len(named_columns) == 1 and (candidates == named_columns or is_timestamp_column(table, named_columns[0])):
            return (named_columns[0],)
    elif other_columns:  # a rating, a time, or both in that order
        if len(other_columns) <= 2 and candidates == other_columns[-1:]:
            return (other_columns[-1],)
        if len(other_columns) <= 2 and is_rating_column(table, other_columns[0]):
            return tuple(other_columns[1:])
        candidates = candidates or other_columns[-1:]
    if candidates:
        raise create_ambiguous_time_error(table, candidates)
    return ()


def parse_column_values(table: Table, arguments: list[str] | None, flag: str) -> dict[int, str]:
    """A flag's COLUMN=VALUE pairs."""
    values = {}
    for argument in arguments or ():
        name, equals_sign, value = argument.partition("=")
        if not equals_sign:
            raise InputError(f"{flag} takes COLUMN=VALUE, not {argument!r}")
        values[find_column(table, "column", name, flag)] = value
    return values


def open_table(file: TextFile, options: ReaderOptions) -> Table:
    def score_header(cells: list[str]) -> int:
        has_user = bool(find_named_columns(cells, "user", options.user_column))
        return has_user + bool(find_named_columns(cells, "item", options.item_column))

    file_format = detect_format(file)
    if file_format == "delimited":
        return delimited.open_delimited_table(file, options.delimiter, score_header)
    if file_format == "Parquet":
        try:
            from aowkit.logs import parquet
        except ImportError:
            raise InputError(f"{file.path} is Parquet, which needs pyarrow; the `parquet` extra installs it") from None
        return parquet.open_parquet_table(file.path)
    table = records.open_json_lines_table(file)
    if len(table.sample) == 1 and not score_header(table.header or []) and not options.user_column:
        raise InputError(f"{file.path} is one JSON object with no user field; {JSON_LINES_ADVICE}")
    return table


def find_layout(file: TextFile, options: ReaderOptions) -> Layout:
    table = open_table(file, options)
    user_column = find_id_column(table, "user", options.user_column, default_column=0)
    item_column = find_id_column(table, "item", options.item_column, default_column=1)
    check_one_event_per_row(table, item_column, is_item_requested=bool(options.item_column))
    other_columns = [column for column in range(table.column_count) if column not in (user_column, item_column)]
    if not table.header and not options.item_column and options.time_column in (None, "none"):
        check_rows_are_not_sequences(table, item_column, other_columns)
    time_columns = find_time_columns(table, options.time_column, other_columns)
    if len({user_column, item_column, *time_columns}) < 2 + len(time_columns):
        message = "two of user, item and time are the same column; pass --user-column and --item-column"
        raise create_layout_error(table, message)
    if options.time_format and not time_columns:
        raise create_layout_error(table, "--time-format needs a time column; pass --time-column")

    time_sample = [" ".join(cells[column].strip() for column in time_columns) for _, cells in table.sample]
    parse_time = times.create_time_parser([cell for cell in time_sample if re.search(r"\d", cell)], options.time_format)
    kept_values = {
        column: set(values.split(",")) for column, values in parse_column_values(table, options.keep, "--keep").items()
    }
    return Layout(table, user_column, item_column, time_columns, parse_time, kept_values)
