"""Translating between the key's item ids and the suspect's."""

from collections.abc import Collection, Sequence
from pathlib import Path

from aowkit import console
from aowkit.console import InputError
from aowkit.items import ItemIndex
from aowkit.logs import delimited
from aowkit.logs.table import SAMPLE_SIZE
from aowkit.logs.text_file import TextFile

UNMAPPED_PREFIX = "?"  # on a suspect's id that the map lacks, so that it is never taken for one of the key's


def read_id_pairs(path: str) -> dict[tuple[str, str], int]:
    """Each distinct pair of ids, with its line number. A row that lacks either id is skipped."""
    lines = list(TextFile(Path(path)).iter_lines())
    delimiter = delimited.detect_delimiter(lines[:SAMPLE_SIZE]) or ","
    line_number_by_pair: dict[tuple[str, str], int] = {}
    incomplete_lines = []
    for line_number, cells in delimited.split_lines_leniently(lines, delimiter):
        if any(cells[2:]):
            raise InputError(f"{path}, line {line_number}: expected two cells, the key's id and then the suspect's")
        if len(cells) > 1 and cells[0] and cells[1]:
            line_number_by_pair.setdefault((cells[0], cells[1]), line_number)
        else:
            incomplete_lines.append(line_number)
    if not line_number_by_pair:
        raise InputError(f"{path} has no row with two cells, the key's id and then the suspect's")
    if incomplete_lines:
        console.log_message(
            f"skipped {len(incomplete_lines)} rows of {path} that lack an id, from line {incomplete_lines[0]}"
        )
    return line_number_by_pair


class IdMap:
    """A delimited file of two columns: the key's id, then the suspect's. It may have a header."""

    def __init__(self, path: str, key_items: Collection[str]) -> None:
        line_number_by_pair = read_id_pairs(path)
        self.key_ids = [key_id for key_id, _ in line_number_by_pair]
        self.suspect_ids = [suspect_id for _, suspect_id in line_number_by_pair]
        self.key_index = ItemIndex(self.key_ids)
        self.suspect_index = ItemIndex(self.suspect_ids)

        line_numbers = list(line_number_by_pair.values())
        for ids, index in (self.key_ids, self.key_index), (self.suspect_ids, self.suspect_index):
            for row, item in enumerate(ids):
                if index[item] != row:
                    lines = f"lines {line_numbers[row]} and {line_numbers[index[item]]}"
                    raise InputError(f"{path}, {lines}: the id {item!r} is mapped to several ids")

        first_column_count = sum(self.key_index[item] >= 0 for item in key_items)
        second_column_count = sum(self.suspect_index[item] >= 0 for item in key_items)
        if second_column_count > 2 * first_column_count:
            raise InputError(f"{path} has its columns swapped: the key's ids must come first, and then the suspect's")
        if not first_column_count:
            raise InputError(f"the first column of {path} has none of the key's ids, such as {min(key_items)!r}")

    def to_suspect_ids(self, history: Sequence[str]) -> list[str]:
        rows = (self.key_index[item] for item in history)
        return [self.suspect_ids[row] for row in rows if row >= 0]

    def to_key_ids(self, items: Sequence[str]) -> list[str]:
        rows = {item: self.suspect_index[item] for item in items}
        return [self.key_ids[row] if row >= 0 else UNMAPPED_PREFIX + item for item, row in rows.items()]
