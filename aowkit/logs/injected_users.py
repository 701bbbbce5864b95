"""Watermark users for a log: their histories, and ids that look like the log's."""

import itertools
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from aowkit.console import InputError
from aowkit.items import History, ItemIndex, report_missing_items
from aowkit.keys import Key
from aowkit.logs.events import Event
from aowkit.logs.options import DEFAULT_MIN_COUNT

MIN_SECONDS_BETWEEN_ROWS = 256  # RecBole stores times as float32, which would tie closer ones
FILLER_COUNT = 2  # leave-one-out holds a user's last two items out
MIN_HISTORY_LENGTH = 5  # other trainers drop users with fewer rows
TARGET_LENGTH_RANGE = (10, 50)  # a user has the log's mean number of rows, within this; trainers read about 50
MIN_COPIES = 40
COPY_FRACTION = 0.2  # of its first item's rows, so that the target is a large part of what follows that item
MAX_SAMPLED_ROWS = 200_000
MAX_ID_TEMPLATES = 1000  # real ids from whose characters a new one is drawn
MIN_SHARING_USERS = 3  # a value that this many real users share identifies none of them

TimedRow = tuple[float, list[str]]


@dataclass
class LogSummary:
    """What one pass over the log shows."""

    users: set[str] = field(default_factory=set)
    item_counts: Counter[str] = field(default_factory=Counter)
    rows_by_item: dict[str, dict[str, list[str]]] = field(default_factory=lambda: defaultdict(dict))  # a few users'
    sample: list[TimedRow] = field(default_factory=list)  # evenly spaced rows, in time order
    spaced_sample: list[TimedRow] = field(default_factory=list)  # those that are MIN_SECONDS_BETWEEN_ROWS apart


def summarize_log(events: Iterable[Event]) -> LogSummary:
    summary = LogSummary()
    stride = 1
    for row_index, (user, item, time, cells) in enumerate(events):
        summary.users.add(user)
        summary.item_counts[item] += 1
        if cells and len(summary.rows_by_item[item]) < MIN_SHARING_USERS:
            summary.rows_by_item[item].setdefault(user, cells)
        if cells and row_index % stride == 0:
            summary.sample.append((time, cells))
            if len(summary.sample) > MAX_SAMPLED_ROWS:
                summary.sample = summary.sample[::2]
                stride *= 2
    if not summary.users:
        raise InputError("the log has no rows")
    summary.sample.sort(key=lambda row: row[0])
    for time, row in summary.sample:
        if not summary.spaced_sample or time - summary.spaced_sample[-1][0] >= MIN_SECONDS_BETWEEN_ROWS:
            summary.spaced_sample.append((time, row))
    return summary


def select_injectable_sequences(key: Key, counts: Counter[str]) -> list[History]:
    """In the log's own ids. Only those whose first probe has one item, so that the log grows little."""
    filtered_counts = {item: count for item, count in counts.items() if count >= DEFAULT_MIN_COUNT}
    matches_filtered = bool(filtered_counts) and key.catalog.matches_counts(filtered_counts)
    key.catalog.check_counts(filtered_counts if matches_filtered else counts, "the key", "the log")
    items = list(counts)
    index = ItemIndex(counts)
    report_missing_items(key.watermark_items, index, "the key", "the log")
    sequences = []
    for sequence, first_probe in zip(key.sequences, key.steps[0], strict=True):
        known_items = tuple(items[index[item]] for item in sequence if index[item] >= 0)
        if len(first_probe.history) == 1 and len(known_items) > 1:
            sequences.append(known_items)
    if not sequences:
        raise InputError("the log lacks the items of every sequence in the key")
    return sequences


def generate_histories(
    sequences: list[History], summary: LogSummary, copies: int | None, generator: random.Random
) -> Iterator[list[str]]:
    """As few users as can hold every copy. Each has several sequences in random order, then fillers."""
    counts = summary.item_counts
    items = list(counts)
    cumulative_counts = list(itertools.accumulate(counts.values()))
    remaining_copies = {
        sequence: copies or max(MIN_COPIES, math.floor(COPY_FRACTION * max(counts[item] for item in sequence[:-1])))
        for sequence in sequences
    }
    time_count = len(summary.spaced_sample) if len(summary.spaced_sample) > 1 else math.inf  # a log may lack times
    min_length, max_length = TARGET_LENGTH_RANGE
    mean_length = counts.total() // len(summary.users)
    capacity = min(max(min_length, mean_length), max_length, len(items), time_count) - FILLER_COUNT
    while remaining_copies:
        selected: list[History] = []
        # A sequence with more copies remaining is likelier to come first, so that they all run out together.
        for sequence in sorted(remaining_copies, key=lambda sequence: generator.random() / remaining_copies[sequence]):
            used_items = list(itertools.chain(*selected))
            if not selected or (len(used_items) + len(sequence) <= capacity and set(used_items).isdisjoint(sequence)):
                selected.append(sequence)
                remaining_copies[sequence] -= 1
        remaining_copies = {sequence: count for sequence, count in remaining_copies.items() if count}
        generator.shuffle(selected)
        history = list(itertools.chain(*selected))
        length = max(MIN_HISTORY_LENGTH, len(history) + FILLER_COUNT)
        if length > len(items):
            raise InputError(f"the log has {len(items)} items, too few for a user with {length} distinct ones")
        while len(history) < length:
            (filler,) = generator.choices(items, cum_weights=cumulative_counts)
            if filler not in history:
                history.append(filler)
        yield history


def generate_similar_value(template: str, generator: random.Random) -> str:
    """Nothing of `template` remains but its length and punctuation."""
    if "@" in template:
        return f"{generator.randbytes(6).hex()}@example.invalid"  # an address that can never reach anyone
    with_new_digits = re.sub(r"\d", lambda _: generator.choice("123456789"), template)
    return re.sub(r"[^\W\d_]", lambda _: generator.choice("abcdef"), with_new_digits)


def generate_numbered_ids(prefix: str, used_ids: set[str], generator: random.Random) -> Iterator[str]:
    """The next numbers, or, if the log's are sparse, random ones in their range."""
    numbers = [name.removeprefix(prefix) for name in used_ids]
    digit_count = min(map(len, numbers))
    minimum = min(map(int, numbers))
    maximum = max(map(int, numbers))
    is_sparse = maximum - minimum > 2 * len(numbers)
    for next_number in itertools.count(maximum + 1):
        preferred_number = generator.randint(minimum, maximum) if is_sparse else next_number
        candidates = (prefix + str(number).zfill(digit_count) for number in (preferred_number, next_number))
        yield next(name for name in candidates if name not in used_ids)


def generate_user_ids(used_ids: set[str], generator: random.Random) -> Iterator[str]:
    """Unused ids like the log's own. The caller adds each one to `used_ids`."""
    ids = sorted(used_ids)
    prefix = ids[0].rstrip("0123456789")
    if all(re.fullmatch(re.escape(prefix) + "[0-9]+", name) for name in ids):
        yield from generate_numbered_ids(prefix, used_ids, generator)
    ids_by_length = defaultdict(list)
    for name in ids:
        ids_by_length[len(name)].append(name)
    while True:
        templates = ids_by_length[len(generator.choice(ids))][:MAX_ID_TEMPLATES]
        if "@" in templates[0]:
            name = generate_similar_value(templates[0], generator)
        else:
            name = "".join(map(generator.choice, zip(*templates, strict=True)))
        while name in used_ids:
            name += generator.choice("0123456789")
        yield name


def generate_users(key: Key, summary: LogSummary, copies: int | None, generator: random.Random) -> dict[str, list[str]]:
    """Each new user's history, by id."""
    users = {}
    used_ids = set(summary.users)
    histories = generate_histories(select_injectable_sequences(key, summary.item_counts), summary, copies, generator)
    for history, user in zip(histories, generate_user_ids(used_ids, generator), strict=False):
        used_ids.add(user)
        users[user] = history
    return users
