"""A log's rows as events, and the events as arrays."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from aowkit import console
from aowkit.console import InputError
from aowkit.logs.columns import Layout
from aowkit.logs.times import NUMBER, is_majority

MISSING_VALUES = {"na", "n/a", "#n/a", "nan", "null", "none", "nil", "\\n", "<na>", "-", "?", "-1", "(not set)"}
MISSING_VALUES |= {"undefined", "unknown", "anonymous", "guest"}
PLACEHOLDER_ROW_FACTOR = 2  # such an id is a placeholder if it has this many times the rows of a frequent real one
FREQUENT_ID_PERCENTILE = 99
ROUNDED_ID = re.compile(r"\d([.,]\d+)?[eE]\+\d\d|(9\d{15}|\d{17,})\.0")  # a float is exact only up to 9e15
INTEGER_ID = re.compile(r"(-?\d+)(\.0)?")

Event = tuple[str, str, float, list[str] | None]  # user, item, time, and the row's cells


@dataclass(frozen=True)
class EventLog:
    """Events in file order. Ids are indexed in the order of their first appearance."""

    path: Path
    users: list[str]
    items: list[str]
    user_indices: np.ndarray
    item_indices: np.ndarray
    times: np.ndarray | None

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        times = None if self.times is None else self.times[rows]
        return replace(self, user_indices=self.user_indices[rows], item_indices=self.item_indices[rows], times=times)


def iter_log_events(layout: Layout, drop_incomplete: bool = False) -> Iterator[Event]:
    """A malformed row stops the reading. The first row is shown as it was read, and dropped rows are counted."""
    table = layout.table
    user_column = layout.user_column  # local variables, because this loop runs for every row
    item_column = layout.item_column
    time_columns = layout.time_columns
    kept_values = layout.kept_values
    item_heading = table.header[item_column] if table.header else None
    dropped_counts: Counter[str] = Counter()
    is_first_event = True
    for line_number, cells in table.iter_rows([user_column, item_column, *time_columns, *kept_values]):
        user = cells[user_column].strip()
        item = cells[item_column].strip()
        if len(time_columns) == 1:
            time_text = cells[time_columns[0]]
        else:
            time_text = " ".join([cells[column].strip() for column in time_columns])
        if item == item_heading and table.header and user.lstrip("\ufeff") == table.header[user_column]:
            dropped_counts["that repeat the header"] += 1
            continue
        if kept_values and not all(cells[column].strip() in values for column, values in kept_values.items()):
            dropped_counts["that --keep does not name"] += 1
            continue
        try:
            if not user or not item:
                raise InputError("the user or the item is empty")
            time = layout.parse_time(time_text) if time_columns else 0.0
        except ValueError as error:
            if not "".join(cells).strip():
                continue
            if user and item and time_text.strip().lower() not in MISSING_VALUES | {"", "nat"}:
                raise InputError(f"{table.format_location(line_number)}: {error}") from None
            if not drop_incomplete:
                cause = "the user, the item or the time is empty; fix the row, or pass --drop-incomplete"
                raise InputError(f"{table.format_location(line_number)}: {cause}") from None
            dropped_counts["without a user, an item or a time"] += 1
            continue
        if is_first_event:
            time_description = f"time {time_text.strip()!r}" if time_columns else "no time, so file order"
            location = table.format_location(line_number)
            console.log_message(f"{location} reads as user {user!r}, item {item!r} and {time_description}")
            is_first_event = False
        yield user, item, time, cells
    for cause, row_count in dropped_counts.items():
        console.log_message(f"dropped {row_count:,} rows {cause}")


def collect_events(events: Iterable[Event], path: Path, has_times: bool = True) -> EventLog:
    index_by_user: dict[str, int] = defaultdict(count().__next__)
    index_by_item: dict[str, int] = defaultdict(count().__next__)
    user_indices = array("i")
    item_indices = array("i")
    times = array("d")
    for user, item, time, _ in events:
        user_indices.append(index_by_user[user])
        item_indices.append(index_by_item[item])
        times.append(time)
    if not index_by_user:
        raise InputError(f"{path} has no rows")
    return EventLog(
        path,
        list(index_by_user),
        list(index_by_item),
        np.asarray(user_indices),
        np.asarray(item_indices),
        np.asarray(times) if has_times else None,
    )


def merge_float_ids(ids: list[str], indices: np.ndarray) -> tuple[list[str], np.ndarray]:
    """A data frame writes a column of integers as 6.0 once it has held a missing value. That id is 6."""
    if not any(name.endswith(".0") for name in ids):
        return ids, indices
    if not all(INTEGER_ID.fullmatch(name) or name.lower() in MISSING_VALUES for name in ids):
        return ids, indices
    index_by_id: dict[str, int] = defaultdict(count().__next__)
    index_map = np.array([index_by_id[name.removesuffix(".0")] for name in ids], np.int32)
    return list(index_by_id), index_map[indices]


def normalize_ids(log: EventLog) -> EventLog:
    """For a file that a spreadsheet or a data frame may have written."""
    has_numeric_users = is_majority(NUMBER.fullmatch, log.users)  # otherwise 1e+10 is a name
    ids = [*log.items, *log.users] if has_numeric_users else log.items
    if rounded_id := next(filter(ROUNDED_ID.fullmatch, ids), None):
        raise InputError(
            f"{log.path}: a spreadsheet or a float column has rounded an id to {rounded_id!r}, which merges different "
            "ids; export that column as text"
        )
    users, user_indices = merge_float_ids(log.users, log.user_indices)
    items, item_indices = merge_float_ids(log.items, log.item_indices)
    return EventLog(log.path, users, items, user_indices, item_indices, log.times)


def resolve_placeholder_ids(log: EventLog, na_ids: str | None) -> EventLog:
    """An id such as NA may be real. If it has far more rows than real ids do, the user must pass --na-ids."""
    is_real_row = np.ones(len(log.user_indices), bool)
    for role, ids, indices in ("user", log.users, log.user_indices), ("item", log.items, log.item_indices):
        is_placeholder = np.array([name.lower() in MISSING_VALUES for name in ids])
        if na_ids == "keep" or not is_placeholder.any():
            continue
        is_real_row &= ~is_placeholder[indices]
        row_counts = np.bincount(indices)
        most_frequent = int(np.where(is_placeholder, row_counts, 0).argmax())
        real_row_counts = row_counts[~is_placeholder]
        frequent_count = np.percentile(real_row_counts, FREQUENT_ID_PERCENTILE) if real_row_counts.size else 0
        if na_ids is None and row_counts[most_frequent] > PLACEHOLDER_ROW_FACTOR * frequent_count:
            raise InputError(
                f"{log.path}: the {role} {ids[most_frequent]!r} has {row_counts[most_frequent]:,} of {len(indices):,} "
                f"rows, and may stand for a missing one. Pass --na-ids drop, --na-ids keep if it is real, "
                f"or another --{role}-column"
            )
    if na_ids != "drop":
        return log
    console.log_message(f"dropped {np.count_nonzero(~is_real_row):,} rows whose user or item is NA or the like")
    return log[is_real_row]


def resolve_tie_order(log: EventLog, ties: str | None) -> EventLog:
    """Rows with the same time keep file order. In a file that is sorted newest first, that may be reversed."""
    if ties is None and log.times is not None:
        order = np.argsort(log.user_indices, kind="stable")
        time_differences = np.diff(log.times[order])[np.diff(log.user_indices[order]) == 0]
        if (time_differences < 0).any() and (time_differences == 0).any() and not (time_differences > 0).any():
            raise InputError(
                f"{log.path} runs newest first, and some of a user's rows have the same time. Pass --ties reverse if "
                "those run newest first too, or --ties file if they do not"
            )
    return log[::-1] if ties == "reverse" else log
