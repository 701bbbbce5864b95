"""From an interaction log or a sequence file to a sorted, filtered dataset."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from aowkit import console
from aowkit.console import InputError
from aowkit.items import ItemIndex
from aowkit.logs import columns, delimited, events, sequence_file
from aowkit.logs.dataset import Dataset
from aowkit.logs.events import EventLog
from aowkit.logs.options import DEFAULT_MIN_COUNT, ReaderOptions
from aowkit.logs.table import SAMPLE_SIZE, detect_format
from aowkit.logs.text_file import TextFile

MIN_KEPT_FRACTION = 0.01  # a filter that keeps less than both of these has emptied the log
MIN_KEPT_ROWS = 1000
MAX_REPEAT_FRACTION = 0.2  # of the events; more suggests several kinds of event for one choice


def is_interaction_log(file: TextFile, options: ReaderOptions) -> bool:
    """Otherwise it is a sequence file."""
    if options.format:
        return options.format == "log"
    has_log_options = options != ReaderOptions(encoding=options.encoding, member=options.member)
    if detect_format(file) != "delimited" or has_log_options:
        return True
    lines = file.read_first_lines(SAMPLE_SIZE)
    if delimited.detect_delimiter(lines):
        return True
    field_counts = {len(line.split()) for line in lines if line.strip()}
    if len(field_counts) == 1 and 2 <= max(field_counts) <= sequence_file.MAX_LOG_COLUMNS:
        raise InputError(
            f"{file.path}, line 1: with {max(field_counts)} fields on every line, this could be a log or a sequence "
            "file; pass --format log or --format sequences"
        )
    return False


def read_interaction_log(file: TextFile, options: ReaderOptions) -> EventLog:
    layout = columns.find_layout(file, options)
    event_stream = events.iter_log_events(layout, options.drop_incomplete)
    log = events.normalize_ids(events.collect_events(event_stream, file.path, has_times=bool(layout.time_columns)))
    return events.resolve_tie_order(events.resolve_placeholder_ids(log, options.na_ids), options.ties)


def read_sequence_file(file: TextFile, delimiter: str | None = None) -> EventLog:
    event_stream = sequence_file.iter_events(file, delimiter)
    return events.normalize_ids(events.collect_events(event_stream, file.path, has_times=False))


def sort_events(log: EventLog, merge_repeats: bool, tie_key: Callable[[str], Any] | None = None) -> EventLog:
    """By user and then time. Ties keep the log's order, or follow `tie_key` of the item's id."""
    sort_keys = [log.user_indices] if log.times is None else [log.times, log.user_indices]
    if tie_key:
        item_order = sorted(range(len(log.items)), key=lambda index: tie_key(log.items[index]))
        sort_keys.insert(0, np.argsort(item_order).astype(np.int32)[log.item_indices])
    log = replace(log, times=None)[np.lexsort(sort_keys)]
    is_repeat = np.append(False, (np.diff(log.user_indices) == 0) & (np.diff(log.item_indices) == 0))
    if merge_repeats:
        console.log_message(f"merged {np.count_nonzero(is_repeat):,} rows into the row before, which has the same item")
        return log[~is_repeat]
    if is_repeat.mean() > MAX_REPEAT_FRACTION:
        console.log_message(
            f"warning: {is_repeat.mean():.0%} of the rows repeat their user's previous item, as when a view, a cart "
            "and a purchase each count. A model will learn to repeat the last item, which inflates its recall. "
            "Pass --merge-repeats, or --keep COLUMN=VALUE for one kind of event"
        )
    return log


def filter_events(log: EventLog, name: str, min_count: int, known_items: ItemIndex | None = None) -> Dataset:
    """One pass over a sorted log: drop rare items, and then users with few events.

    `known_items` are those of a model that the log will update. Then only new items are filtered, and no user is.
    """
    row_count = len(log.item_indices)
    if np.bincount(log.user_indices, minlength=1).max() < 2:
        raise InputError(f"{log.path}: no user has two events; a log needs a row, or a list's element, for each event")
    is_item_kept = np.bincount(log.item_indices, minlength=len(log.items)) >= min_count
    min_user_count = min_count
    if known_items:
        is_item_kept |= np.array([known_items[item] >= 0 for item in log.items])
        min_user_count = 1
    log = log[is_item_kept[log.item_indices]]
    lengths = np.bincount(log.user_indices, minlength=len(log.users))
    is_user_kept = lengths >= min_user_count
    kept_events = log.item_indices[is_user_kept[log.user_indices]]
    if min_count > 1:
        console.log_message(
            f"of {row_count:,} rows, dropped {row_count - len(log.item_indices):,} for items with under {min_count} "
            f"rows, then {len(log.item_indices) - len(kept_events):,} for users with under {min_user_count}"
        )
    if len(kept_events) < max(1, min(MIN_KEPT_ROWS, MIN_KEPT_FRACTION * row_count)):
        raise InputError(
            f"the filter left nothing to learn from ({len(kept_events)} of {row_count:,} rows); lower --min-count"
        )
    users = [log.users[index] for index in np.flatnonzero(is_user_kept).tolist()]
    return Dataset.from_events(name, users, log.items, kept_events, lengths[is_user_kept])


def read_dataset(
    path: Path, options: ReaderOptions, min_count: int | None, merge_repeats: bool, known_items: ItemIndex | None = None
) -> tuple[EventLog, Dataset]:
    """A user's file, before and after the filter. A sequence file is taken as already filtered."""
    file = TextFile(path, options.encoding, options.member)
    if is_interaction_log(file, options):
        log = read_interaction_log(file, options)
        default_min_count = DEFAULT_MIN_COUNT
    else:
        log = read_sequence_file(file, options.delimiter)
        default_min_count = 1
    name = Path(path.name.removesuffix(".gz").removesuffix(".zip")).stem
    log = sort_events(log, merge_repeats)
    return log, filter_events(log, name, min_count or default_min_count, known_items)
