"""Appending rows to a copy of a log, in the log's own format."""

import codecs
import contextlib
import csv
import gzip
import io
import json
import zipfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from aowkit import files
from aowkit.console import InputError
from aowkit.logs import delimited, records
from aowkit.logs.columns import Layout
from aowkit.logs.table import SAMPLE_SIZE
from aowkit.logs.text_file import TextFile

GZIP_LEVEL = 6  # the gzip program's default; Python's 9 is several times slower
MAX_CHARACTER_BYTES = 4


def format_json_lines(rows: Iterable[list[str]], layout: Layout, file: TextFile) -> str:
    """A field that the log holds as a number, a list or the like is written as one."""
    header = layout.table.header or []
    sample = [record for _, record in islice(records.iter_json_records(file, float), SAMPLE_SIZE)]
    field_names = {name for record in sample for name in record}
    text_fields = {name for record in sample for name, value in record.items() if isinstance(value, str)}
    for name in (header[column] for column in (layout.user_column, layout.item_column, *layout.time_columns)):
        if name not in field_names or any(isinstance(record.get(name), list) for record in sample):
            raise InputError(f"inject.py cannot write into a list or an object, as {name}; use a line for each event")

    def parse_cell(name: str, cell: str) -> object:
        with contextlib.suppress(ValueError):
            return cell if name in text_fields else json.loads(cell)
        return None

    def format_row(row: list[str]) -> str:
        record = {name: parse_cell(name, cell) for name, cell in zip(header, row, strict=True) if name in field_names}
        return json.dumps(record) + "\n"

    return "".join(map(format_row, rows))


def format_delimited(rows: Iterable[list[str]], delimiter: str, template_line: str) -> str:
    """Rows with the quoting and line ending of `template_line`."""
    text = io.StringIO()
    content = template_line.rstrip("\r\n")
    writer = csv.writer(
        text,
        delimiter=delimiter.replace("::", delimited.UNIT_SEPARATOR),
        lineterminator=template_line[len(content) :] or "\n",
        quoting=csv.QUOTE_ALL if content.startswith('"') and content.endswith('"') else csv.QUOTE_MINIMAL,
    )
    writer.writerows(rows)
    return text.getvalue().replace(delimited.UNIT_SEPARATOR, "::")


def write_extended_copy(source: TextFile, appended_text: str, output_path: Path) -> None:
    """The source's bytes, then `appended_text` in the same encoding; compressed if the path ends in .gz or .zip."""
    encoding = codecs.lookup(source.encoding or "utf-8").name
    if encoding == "utf-16" and next(source.iter_chunks()).startswith(codecs.BOM_UTF16_BE):
        encoding = "utf-16-be"
    encoder = codecs.getincrementalencoder(encoding)()
    encoder.encode("")  # discards the byte-order mark
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.open_atomic(output_path, private=True))
        if output_path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile(output_path.name, "wb", GZIP_LEVEL, file))  # type: ignore[arg-type]
        elif output_path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = stack.enter_context(archive.open(source.member or output_path.stem, "w", force_zip64=True))
        last_bytes = b""
        for chunk in source.iter_chunks():
            file.write(chunk)
            last_bytes = (last_bytes + chunk)[-MAX_CHARACTER_BYTES:]
        if not last_bytes.endswith((encoder.encode("\n"), encoder.encode("\r"))):
            line_ending = appended_text[len(appended_text.rstrip("\r\n")) :]
            file.write(encoder.encode(line_ending))
        file.write(encoder.encode(appended_text))
