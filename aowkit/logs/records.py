"""Nested records as a table. A dotted name selects a field of an object, and a list gives a row for each element."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from aowkit.console import InputError
from aowkit.logs.table import SAMPLE_SIZE, NumberedRow, Table
from aowkit.logs.text_file import TextFile

Record = dict[str, Any]
NumberedRecords = Iterator[tuple[int, Record]]


def to_cell(value: object) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        case dict() | list() | bool():
            return json.dumps(value, default=str)
        case float() if math.isnan(value):
            return ""
        case bytes():
            return value.decode(errors="backslashreplace")
        case Decimal():
            return str(int(value)) if value == int(value) else f"{value:f}"
        case timedelta():
            return str(value.total_seconds())
    return str(value)


def iter_leaf_names(value: object, name: str) -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from iter_leaf_names(element, name)
    elif isinstance(value, dict):
        for field, field_value in value.items():
            yield from iter_leaf_names(field_value, f"{name}.{field}")
    else:
        yield name


def select_field(value: object, dotted_name: str) -> object:
    """Each list on the path gives a list of values."""
    if isinstance(value, list):
        return [select_field(element, dotted_name) for element in value]
    if not isinstance(value, dict):
        return None
    if dotted_name in value:
        return value[dotted_name]
    field, _, remaining_name = dotted_name.partition(".")
    return select_field(value.get(field), remaining_name)


def explode_lists(values: list[Any]) -> Iterator[list[Any]]:
    """Parallel lists give a row for each index, in which the other values repeat."""
    lengths = {len(value) for value in values if isinstance(value, list)}
    if len(lengths) > 1:
        raise InputError("its lists differ in length, so their elements cannot be paired")
    if not lengths:
        yield values
    for index in range(max(lengths, default=0)):
        yield from explode_lists([value[index] if isinstance(value, list) else value for value in values])


def open_record_table(path: Path, file_format: str, iter_records: Callable[[list[str]], NumberedRecords]) -> Table:
    """`iter_records(names)` gives records that have at least those fields, or for no names all of them."""
    sample = list(islice(iter_records([]), SAMPLE_SIZE))
    field_names = [name for _, record in sample for name in record]
    leaf_names = [leaf for _, record in sample for name in record for leaf in iter_leaf_names(record[name], name)]
    header = list(dict.fromkeys(field_names + leaf_names))

    def iter_sample_rows() -> Iterator[NumberedRow]:
        """Each list is represented by its first element."""
        for line_number, record in sample:
            first_values = [next(explode_lists([select_field(record, name)]), [None])[0] for name in header]
            yield line_number, list(map(to_cell, first_values))

    def iter_event_rows(columns: Sequence[int]) -> Iterator[NumberedRow]:
        names = [header[column] for column in columns]
        for line_number, record in iter_records(names):
            record_cells = [to_cell(record.get(name)) for name in header]
            try:
                for values in explode_lists([select_field(record, name) for name in names]):
                    cells = record_cells.copy()
                    for column, value in zip(columns, values, strict=True):
                        if isinstance(value, dict):
                            raise InputError(f"{header[column]} is an object; name one of its fields, after a dot")
                        cells[column] = to_cell(value)
                    yield line_number, cells
            except InputError as error:
                raise InputError(f"{table.format_location(line_number)}: {error}") from None

    def iter_rows(columns: Sequence[int]) -> Iterator[NumberedRow]:
        return iter_event_rows(columns) if columns else iter_sample_rows()

    table = Table(path, file_format, header, len(header), iter_rows)
    return table


def iter_json_records(file: TextFile, parse_float: Callable[[str], object] = str) -> NumberedRecords:
    decode = json.JSONDecoder(parse_float=parse_float).decode
    for line_number, line in enumerate(file.iter_lines(), 1):
        if not line.strip():
            continue
        try:
            record = decode(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{file.path}, line {line_number}: not a complete JSON object, as JSON Lines requires")
        yield line_number, record


def open_json_lines_table(file: TextFile) -> Table:
    return open_record_table(file.path, "JSON Lines", lambda _: iter_json_records(file))
