"""Delimited text as people save it: with any delimiter, a title above the header, and stray quotes."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from aowkit import console
from aowkit.console import InputError
from aowkit.logs.table import SAMPLE_SIZE, NumberedRow, Table
from aowkit.logs.text_file import MAX_LINE_LENGTH, TextFile

DELIMITERS = ("::", "\t", ";", ",")  # of equally good ones the first wins, so decimal commas lose to semicolons
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
RARELY_QUOTED_DELIMITERS = ("::", "\t")  # with these, a quote that does not wrap a whole cell is ordinary text
UNIT_SEPARATOR = "\x1f"  # replaces "::", because the csv module takes one character
MAX_TITLE_LINES = 20

HeaderScorer = Callable[[list[str]], int]  # how many of the user and item columns a row's cells name


def parse_delimiter(name: str) -> str:
    """The delimiter that the value of --delimiter stands for."""
    delimiter = DELIMITER_NAMES.get(name, name)
    if len(delimiter) != 1 and delimiter != "::":
        raise InputError(f"--delimiter must be one character, tab, space or ::, not {name!r}")
    return delimiter


def get_sequence_flags(delimiter: str) -> str:
    """The flags that read a sequence file with this delimiter."""
    return "--format sequences" + ("" if delimiter.isspace() else f" --delimiter {shlex.quote(delimiter)}")


def split_plain(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == " " else line.rstrip("\r\n").split(delimiter)


def split_quoted(text: str, delimiter: str) -> list[str] | None:
    """One row's cells by the rules of CSV, or None if its quotes break them."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    if delimiter != " " and '" ' in text:  # the csv module allows no space after a closing quote
        text = re.sub(rf'" +(?={re.escape(delimiter)}|[\r\n]*\Z)', '"', text)
    if delimiter == "::":
        text = text.replace("::", UNIT_SEPARATOR)
        delimiter = UNIT_SEPARATOR
    try:
        return next(csv.reader([text.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def split_lines_leniently(lines: list[str], delimiter: str) -> list[NumberedRow]:
    """The non-empty lines as cells, however malformed. Lines inside a quoted cell are skipped."""
    rows = []
    is_inside_quotes = False
    for line_number, line in enumerate(lines, 1):
        if is_inside_quotes:
            is_inside_quotes = line.count('"') % 2 == 0
            continue
        cells = split_quoted(line, delimiter)
        if cells is None and delimiter not in RARELY_QUOTED_DELIMITERS:  # a quoted cell may continue on the next line
            cells = split_quoted(line + '"', delimiter)
            is_inside_quotes = cells is not None
        cells = [cell.strip() for cell in cells or split_plain(line, delimiter)]
        if any(cells):
            rows.append((line_number, cells))
    return rows


def detect_delimiter(lines: list[str]) -> str | None:
    """The delimiter that splits the most lines into the same number of cells, if it splits at least half of them."""

    def count_consistent_rows(delimiter: str) -> int:
        rows = split_lines_leniently(lines, delimiter)
        cell_counts = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        return max(cell_counts.values(), default=0) if cell_counts.total() >= len(rows) / 2 else 0

    best_delimiter = max(DELIMITERS, key=count_consistent_rows)
    return best_delimiter if count_consistent_rows(best_delimiter) else None


def find_table_start(rows: list[list[str]], score_header: HeaderScorer) -> tuple[int, bool]:
    """The index of the table's first row, below any title, and whether that row is a header."""
    for index, cells in enumerate(rows[:MAX_TITLE_LINES]):
        if score_header(cells) == 2:
            return index, True
    start = next((index for index, cells in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
    first_row, *other_rows = rows[start:]
    columns = zip(first_row, zip(*other_rows, strict=False), strict=False)
    numeric_column_heads = [head for head, cells in columns if all(re.match(r"-?\d", cell) for cell in cells)]
    min_numeric_columns = 1 if len(first_row) > 2 else 2  # an id may begin with either a letter or a digit
    has_text_above_numbers = all(head[:1].isalpha() for head in numeric_column_heads)
    looks_like_header = len(numeric_column_heads) >= min_numeric_columns and has_text_above_numbers
    return start, score_header(first_row) > 0 or looks_like_header


def open_delimited_table(file: TextFile, delimiter_name: str | None, score_header: HeaderScorer) -> Table:
    lines = file.read_first_lines(SAMPLE_SIZE)
    delimiter = parse_delimiter(delimiter_name) if delimiter_name else detect_delimiter(lines) or " "
    if not (rows := split_lines_leniently(lines, delimiter)):
        raise InputError(f"{file.path} has no rows")
    start, has_header = find_table_start([cells for _, cells in rows], score_header)
    line_number, first_row = rows[start]
    measured_rows = [first_row] if has_header else [cells for _, cells in rows[start:]]
    column_counts = Counter(max(column for column, cell in enumerate(cells, 1) if cell) for cells in measured_rows)
    ((column_count, _),) = column_counts.most_common(1)
    if column_count < 2:
        raise InputError(f"{file.path}, line {line_number}: found one column, not a user and an item; pass --delimiter")
    if start:
        console.log_message(f"skipped the title of {file.path}, above line {line_number}")

    def iter_rows(_: Sequence[int]) -> Iterator[NumberedRow]:
        return iter_delimited_rows(file, delimiter, line_number if has_header else line_number - 1, column_count)

    header = first_row[:column_count] if has_header else None
    return Table(
        file.path, "delimited", header, column_count, iter_rows, delimiter, line_number if has_header else None
    )


def create_cell_count_error(location: str, cells: list[str], column_count: int, delimiter: str) -> InputError:
    has_mixed_delimiters = " " in cells[0].strip()
    advice = "save it with spaces only" if has_mixed_delimiters else f"pass {get_sequence_flags(delimiter)}"
    return InputError(
        f"{location}: found {len(cells)} cells where other rows have {column_count}; fix the row, "
        f"or, if each line is a user's id and then that user's items, {advice}"
    )


def iter_delimited_rows(
    file: TextFile, delimiter: str, skipped_line_count: int, column_count: int
) -> Iterator[NumberedRow]:
    """Every row has `column_count` cells, and no quoted cell may absorb a line that would be a row by itself."""

    def is_complete_row(cells: list[str] | None) -> bool:
        return cells is not None and len(cells) >= column_count and not "".join(cells[column_count:]).strip()

    lines = islice(enumerate(file.iter_lines(), 1), skipped_line_count, None)
    lookahead: tuple[int, str] | None = None
    while numbered_line := lookahead or next(lines, None):
        line_number, line = numbered_line
        lookahead = None
        cells = split_plain(line, delimiter)
        if '"' in line:
            text = line
            quoted_cells = split_quoted(text, delimiter)
            # While a quoted cell is open, append the next line.
            while quoted_cells is None and len(text) < MAX_LINE_LENGTH and split_quoted(text + '"', delimiter):
                lookahead = next(lines, None)
                if not lookahead or (is_complete_row(cells) and is_complete_row(split_plain(lookahead[1], delimiter))):
                    break
                text += lookahead[1]
                lookahead = None
                quoted_cells = split_quoted(text, delimiter)
            is_plain_row = text == line and is_complete_row(cells) and not is_complete_row(quoted_cells)
            if not (is_plain_row and delimiter in RARELY_QUOTED_DELIMITERS):
                if quoted_cells is None:
                    raise InputError(f"{file.path}, line {line_number}: a quote is misplaced or never closed")
                cells = quoted_cells
        if len(cells) == column_count:
            yield line_number, cells
        elif is_complete_row(cells):
            yield line_number, cells[:column_count]
        elif "".join(cells).strip():
            raise create_cell_count_error(f"{file.path}, line {line_number}", cells, column_count, delimiter)
