"""Files of queries and ranked lists: JSON Lines such as {"history": ["31", "7"], "items": ["12", "9"]}."""

import functools
import json
import sys
from pathlib import Path
from typing import Any

from aowkit.console import InputError
from aowkit.items import to_item_id

MAX_LINE_BYTES = 32 * 2**20  # a file has no limit, because it is read line by line and each id is stored once


def format_line(record: dict[str, Any]) -> str:
    line = json.dumps(record) + "\n"
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"a query and its list take {len(line):,} bytes, above the limit of {MAX_LINE_BYTES:,}")
    return line


def parse_line(line: bytes) -> dict[str, Any]:
    record = json.loads(line.decode("utf-8-sig"))
    if not isinstance(record, dict) or record.get("history") is None:
        raise InputError('no "history"')
    for name in ("history", "items"):
        if record.get(name) is not None:
            if not isinstance(record[name], list):
                raise InputError(f'"{name}" is not a list')
            record[name] = [sys.intern(to_item_id(item)) for item in record[name]]
    return record


def read_records(path: str | Path) -> list[dict[str, Any]]:
    """Every line's object, with its ids as text. A transcript's last line is skipped if it is truncated."""
    records: list[dict[str, Any]] = []
    with open(path, "rb") as file:
        lines = iter(functools.partial(file.readline, MAX_LINE_BYTES + 1), b"")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"{path}, line {line_number}: the line exceeds the limit of {MAX_LINE_BYTES:,} bytes")
            try:
                if line.strip():
                    records.append(parse_line(line))
            except (ValueError, RecursionError) as error:
                if records and "transcript" in records[0] and not line.endswith(b"\n"):
                    break
                example = '{"history": ["31", "7"]}'
                raise InputError(
                    f"{path}, line {line_number}: {error}. Each line is UTF-8 JSON like {example}"
                ) from None
    return records
