"""A log of any format as rows of text cells, and detecting that format."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from aowkit.console import InputError
from aowkit.logs.text_file import TextFile

SAMPLE_SIZE = 200  # rows, from which the layout is inferred
PARQUET_MAGIC = b"PAR1"
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
ZIP_MAGIC = b"PK\3\4"
VERSIONED_TABLE_MARKERS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
MAX_PARTITION_DEPTH = 4  # a partition's directory is at most this far below its table's
JSON_LINES_ADVICE = 'save it as JSON Lines, with one object on each line, as {"user": 1, "item": [7, 8, 9]}'

NumberedRow = tuple[int, list[str]]  # a line number, and the cells


@dataclass(frozen=True)
class Table:
    path: Path
    file_format: str  # "delimited", "JSON Lines" or "Parquet"
    header: list[str] | None
    column_count: int
    iter_rows: Callable[[Sequence[int]], Iterator[NumberedRow]]  # takes the needed columns, user and item first
    delimiter: str = ""
    header_line_number: int | None = None

    @functools.cached_property
    def sample(self) -> list[NumberedRow]:
        nonempty_rows = ((line_number, cells) for line_number, cells in self.iter_rows([]) if "".join(cells).strip())
        if not (rows := list(islice(nonempty_rows, SAMPLE_SIZE))):
            raise InputError(f"{self.path} has {'a header and ' if self.header else ''}no rows")
        return rows

    def get_column_sample(self, column: int) -> list[str]:
        """The column's first non-empty cells."""
        return [cells[column].strip() for _, cells in self.sample if cells[column].strip()]

    def format_location(self, line_number: int) -> str:
        return f"{self.path}, {'row' if self.file_format == 'Parquet' else 'line'} {line_number}"


def read_magic_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(PARQUET_MAGIC))


def check_parquet_directory(directory: Path) -> None:
    """A directory is read only as plain Parquet parts, all of which hold current rows."""
    for parent in directory.resolve(), *directory.resolve().parents[:MAX_PARTITION_DEPTH]:
        for pattern, table_format in VERSIONED_TABLE_MARKERS.items():
            if any(parent.glob(pattern)):
                raise InputError(
                    f"{parent} is a table in {table_format} format, whose parts include rows that were since removed; "
                    "export its current version as Parquet or CSV"
                )
    for path in sorted(directory.rglob("*")):
        is_metadata = any(name.startswith(("_", ".")) for name in path.relative_to(directory).parts)
        if path.is_file() and not is_metadata and read_magic_bytes(path) != PARQUET_MAGIC:
            raise InputError(
                f"{directory} is a directory, which is read only as Parquet parts, and {path.name} is not Parquet. "
                "Join the files into one log; put train, validation and test rows in that order"
            )


def detect_format(file: TextFile) -> str:
    if file.path.is_dir():
        check_parquet_directory(file.path)
        return "Parquet"
    magic = read_magic_bytes(file.path)
    if magic == PARQUET_MAGIC:
        return "Parquet"
    if magic == XLS_MAGIC or (magic == ZIP_MAGIC and file.path.suffix.lower() in (".xlsx", ".xlsm", ".ods")):
        raise InputError(f"{file.path} is a spreadsheet workbook (xlsx, xls or ods); save it as CSV, with ids as text")
    opening_text = "".join(file.read_first_lines(2)).lstrip()
    if re.match(r"\[\s*\{", opening_text):
        raise InputError(f"{file.path} is one JSON array; {JSON_LINES_ADVICE}")
    if re.match(r'\{ *[\r\n]+\s*"', opening_text):
        raise InputError(f"{file.path} is one JSON document over several lines; {JSON_LINES_ADVICE}")
    if re.match(r"\{u?'", opening_text):
        raise InputError(f"{file.path} holds Python dicts, not JSON; save it as JSON Lines, or use the steam preset")
    return "JSON Lines" if re.search(r'^\s*\{\s*"', opening_text, re.MULTILINE) else "delimited"
