"""A sequence file: on each line a user's id, then that user's item ids in time order."""

import re
from collections.abc import Iterator
from itertools import islice

from aowkit.console import InputError
from aowkit.logs import columns, delimited
from aowkit.logs.table import SAMPLE_SIZE
from aowkit.logs.text_file import TextFile
from aowkit.logs.times import is_majority

MAX_LOG_COLUMNS = 4  # without a header: user, item, rating and time


def iter_rows(file: TextFile, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty line's number and cells. An id that contains the delimiter is quoted."""
    for line_number, line in enumerate(file.iter_lines(), 1):
        if '"' in line:
            cells = delimited.split_quoted(line.strip(), delimiter)
        else:
            cells = delimited.split_plain(line, delimiter)
        if cells is None:
            raise InputError(f"{file.path}, line {line_number}: a quote is misplaced or never closed")
        if delimiter != " ":  # a spreadsheet pads short rows with empty cells
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if not all(cells):
                raise InputError(f"{file.path}, line {line_number}: cell {cells.index('') + 1} is empty")
        if cells:
            yield line_number, cells


def check_layout(file: TextFile, rows: list[list[str]]) -> None:
    """Refuse a file whose first `rows` would be read as wrong ids."""
    if not rows or len(rows[0]) == 1:  # a line without items has its own error
        return
    first_row, *other_rows = rows
    items = [item for row in rows for item in row[1:]]
    has_mixed_delimiters = is_majority(re.compile(r"[,;|]$").search, items)
    if has_mixed_delimiters or is_majority(columns.JOINED_IDS.fullmatch, [row[0] for row in rows]):
        raise InputError(f"{file.path} separates ids with both spaces and punctuation; save it with spaces only")

    def has_digit(cell: str) -> bool:
        return any(map(str.isdigit, cell))

    others_have_digits = bool(other_rows) and all(has_digit(item) for row in other_rows for item in row[1:])
    names_user_column = bool(columns.find_named_columns(first_row[:1], "user"))
    if not any(map(has_digit, first_row)) and (others_have_digits or names_user_column):
        raise InputError(
            f"{file.path} starts with the header {' '.join(first_row)!r:.100}, and a sequence file has none; remove it"
        )


def iter_events(file: TextFile, delimiter_name: str | None = None) -> Iterator[tuple[str, str, float, None]]:
    """Yield the reader's events, which here have neither a time nor cells."""
    delimiter = delimited.parse_delimiter(delimiter_name or " ")
    sample = [cells for _, cells in islice(iter_rows(file, delimiter), SAMPLE_SIZE)]
    check_layout(file, sample)
    line_number_by_user: dict[str, int] = {}
    for line_number, (user, *items) in iter_rows(file, delimiter):
        location = f"{file.path}, line {line_number}"
        if not items:
            other_delimiter = delimited.detect_delimiter([user]) or ("|" if "|" in user else None)
            advice = f". If ids are separated by {other_delimiter!r}, name that with --delimiter" * bool(
                other_delimiter
            )
            raise InputError(f"{location}: the user {user!r:.100} has no items{advice}")
        if line_number_by_user.setdefault(user, line_number) != line_number:
            advice = "If the lines hold only items, start each with a unique id, such as its line number"
            if {len(row) for row in sample} == {1 + len(items)} and len(items) <= MAX_LOG_COLUMNS - 1:
                advice += ". If each line is one event, pass --format log"
            raise InputError(
                f"{location}: user {user!r} is also on line {line_number_by_user[user]}, but a sequence file has one "
                f"line for each user. {advice}"
            )
        for item in items:
            yield user, item, 0.0, None
