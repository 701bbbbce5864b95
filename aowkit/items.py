"""Item ids, which are text everywhere outside a tensor, and checks that two catalogs are of the same items."""

from __future__ import annotations

import functools
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aowkit import console
from aowkit.console import InputError

WHOLE_NUMBER = re.compile(r"\s*\+?(-?)0*([0-9]+)(?:\.0*)?\s*")
MAX_BESTSELLERS = 100
BESTSELLER_FRACTION = 0.05  # a bestseller is in this top fraction of the catalog
BESTSELLER_MEDIAN_MULTIPLE = 3  # and has this many times the median item's interactions
MAX_SIZE_RATIO = 4  # catalogs whose sizes differ by more than this factor are unrelated
MIN_POPULAR_EVENT_FRACTION = 2 / 3  # of recent events, in the catalog's more popular half; unrelated events give 1/2
MAX_IDS_IN_MESSAGE = 10

History = tuple[str, ...]


def parse_strings(values: object) -> tuple[str, ...]:
    """A list of strings from a file. Anything else raises TypeError."""
    if not isinstance(values, list) or not set(map(type, values)) <= {str}:
        raise TypeError
    return tuple(values)


def to_item_id(value: Any) -> str:
    """A number stands for its digits, so 7 and 7.0 are both "7"."""
    if isinstance(value, str):
        return str(value)
    value = value.item() if hasattr(value, "item") else value  # numpy's and torch's scalars
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"an item id must be text or a number, not a {type(value).__name__}")
    return str(int(value) if value % 1 == 0 else value)


def get_id_sort_key(item: str) -> tuple[int, str]:
    """Sorts integers by value, and any other ids in a fixed order."""
    return len(item), item


def normalize_response(response: Iterable[Any] | None, top_k: int) -> list[str]:
    """The first `top_k` ids, with repeats counted once."""
    if isinstance(response, str | bytes):
        raise InputError("a response must be a list of item ids, not one string")
    if response is None:
        return []
    return list(dict.fromkeys(item if type(item) is str else to_item_id(item) for item in islice(response, top_k)))


def to_canonical_integer(item: str) -> str | None:
    """The plain digits of an id such as "007" or "7.0", or None if it is not an integer."""
    match = WHOLE_NUMBER.fullmatch(item)
    return match[1] + match[2] if match else None


class ItemIndex(dict[str, int]):
    """Each id's index in a list, and -1 for an unknown id.

    An id that is not in the list matches one with the same integer value, such as "7.0" or "007" for "7", provided
    that there is only one such.
    """

    def __init__(self, items: Iterable[str]) -> None:
        super().__init__((item, index) for index, item in enumerate(items))

    @functools.cached_property
    def index_by_integer(self) -> dict[str | None, int]:
        indices_by_integer = defaultdict(list)
        for item, index in self.items():
            indices_by_integer[to_canonical_integer(item)].append(index)
        return {integer: indices[0] for integer, indices in indices_by_integer.items() if integer and len(indices) == 1}

    def __missing__(self, item: str) -> int:
        text = to_item_id(item)
        return self[text] if text in self else self.index_by_integer.get(to_canonical_integer(text), -1)


def sort_by_popularity(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=counts.__getitem__, reverse=True)


@dataclass(frozen=True)
class CatalogSummary:
    """Enough of a catalog to recognize it next month, and to distinguish it from another with numbered items."""

    size: int
    bestsellers: tuple[str, ...]

    @staticmethod
    def from_counts(counts: Mapping[str, int]) -> CatalogSummary:
        min_count = BESTSELLER_MEDIAN_MULTIPLE * max(1, statistics.median(counts.values()))
        top_items = sort_by_popularity(counts)[: min(MAX_BESTSELLERS, int(BESTSELLER_FRACTION * len(counts)))]
        return CatalogSummary(len(counts), tuple(item for item in top_items if counts[item] >= min_count))

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> CatalogSummary:
        return CatalogSummary(max(1, record["size"]), parse_strings(record["bestsellers"]))

    def to_record(self) -> dict[str, object]:
        """These names are hashed into commitments and into grain's signs."""
        return {"size": self.size, "bestsellers": self.bestsellers}

    def matches_counts(self, counts: Mapping[str, int]) -> bool:
        """Whether that catalog has a similar size, and has most of the bestsellers in its top quarter."""
        index = ItemIndex(counts)
        values = list(counts.values())
        upper_quartile = sorted(values)[len(values) * 3 // 4]
        popular_count = sum(index[item] >= 0 and values[index[item]] >= upper_quartile for item in self.bestsellers)
        has_similar_size = 1 / MAX_SIZE_RATIO <= len(counts) / self.size <= MAX_SIZE_RATIO
        return has_similar_size and popular_count >= len(self.bestsellers) / 2

    def check_counts(self, counts: Mapping[str, int], own_name: str, other_name: str) -> None:
        if not self.matches_counts(counts):
            raise InputError(
                f"{own_name} is from another catalog than {other_name}: their sizes or popular items differ widely"
            )


def check_same_catalog(known: Mapping[str, int], recent: Mapping[str, int], known_name: str, recent_name: str) -> None:
    """Refuse `recent` item counts of an unrelated catalog. They may cover only a part of `known`, as one day's do."""
    catalog = CatalogSummary.from_counts(known)
    if len(recent) < len(known):  # too few events may show no bestsellers, so weigh all of them
        index = ItemIndex(sort_by_popularity(known))
        known_events = [(index[item], count) for item, count in recent.items() if index[item] >= 0]
        popular_event_count = sum(count for rank, count in known_events if rank < len(known) / 2)
        required_count = MIN_POPULAR_EVENT_FRACTION * sum(count for _, count in known_events)
        if known_events and (popular_event_count >= required_count or not catalog.bestsellers):
            return
    catalog.check_counts(recent, known_name, recent_name)


def report_missing_items(items: Collection[str], index: ItemIndex, items_name: str, index_name: str) -> None:
    missing = sorted(item for item in items if index[item] < 0)
    if len(missing) > len(items) / 2:
        raise InputError(
            f"{items_name} is from another catalog: {index_name} lacks {len(missing)} of its {len(items)} items"
        )
    if missing:
        examples = ", ".join(missing[:MAX_IDS_IN_MESSAGE]) + (", ..." if len(missing) > MAX_IDS_IN_MESSAGE else "")
        console.log_message(
            f"{len(missing)} of {items_name}'s {len(items)} items are missing from {index_name}: {examples}"
        )
