"""Responses that could never have shown a watermark. They make a check inconclusive, and never change its p."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from aowkit.items import CatalogSummary, History

MAX_EXAMINED_LISTS = 1000  # more would change no diagnosis
SUFFICIENT_RESPONSE_COUNT = 1000  # however many queries were refused; a plain copy shows grain within 250
EXAMPLE_ID_COUNT = 3  # of each side, in a message
MAX_EXAMPLE_ID_LENGTH = 60
MIN_RELATIVE_ID_OVERLAP = 0.25  # of the overlap between the suspect's ids and the key's that chance would give
MIN_CONSTANT_FRACTION = 0.9  # of the listings; excluding seen items changes a few
FREQUENT_ITEM_Z_SCORE = 5  # an id that is listed this many standard deviations above chance is frequent
MIN_FREQUENT_ITEMS = 8
MIN_BESTSELLER_LIFT = 2  # the key's bestsellers must be among the frequent items this many times as often as by chance

Exchange = tuple[History, list[str]]  # a query and its response


def describe_too_few_responses(answered_count: int, query_count: int) -> str:
    return (
        f"The suspect answered only {answered_count} of {query_count} queries: check that it uses the key's item ids "
        "and accepts such histories, or pass --max-history, and then query it again."
    )


def describe_partial_check(remaining_count: int, total_count: int) -> str:
    return (
        f"The check stopped short: {remaining_count:,} of the key's {total_count:,} queries remain, and they could "
        "still show the watermark. Send them all, in order."
    )


def get_id_pattern(item: str) -> str:
    """item_7 and part_12 both have the pattern a_9."""
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "9", item))


def shift_ids(items: list[str], offset: int) -> list[str]:
    return [str(int(item) + offset) if re.fullmatch(r"[0-9]{1,18}", item) else item for item in items]


def has_foreign_ids(listed_items: Collection[str], known_items: Collection[str], known_fraction: float) -> bool:
    shared_count = sum(item in known_items for item in listed_items)
    if not shared_count and set(map(get_id_pattern, listed_items)).isdisjoint(map(get_id_pattern, known_items)):
        return True
    return shared_count < MIN_RELATIVE_ID_OVERLAP * known_fraction * len(listed_items)


def is_constant_list(exchanges: Sequence[Exchange]) -> bool:
    """Whether every list starts as the first does, apart from seen items, which a service may exclude."""
    (first_history, first_list), *other_exchanges = exchanges

    def matches_first_list(history: History, items: list[str]) -> bool:
        seen_items = {*history, *first_history}
        expected = [item for item in first_list if item not in seen_items]
        actual = [item for item in items if item not in seen_items]
        return expected[: len(actual)] == actual[: len(expected)]

    return bool(other_exchanges) and all(matches_first_list(*exchange) for exchange in other_exchanges)


def is_constant_item_set(exchanges: Sequence[Exchange], catalog: CatalogSummary) -> bool:
    """Whether one list's items fill nearly all the lists, in any order. Lists of most of the catalog always do."""
    length = max(len(items) for _, items in exchanges)
    listing_counts = Counter(item for _, items in exchanges for item in items)
    most_common_total = sum(count for _, count in listing_counts.most_common(length))
    is_informative = len(exchanges) > 1 and length < catalog.size / 2
    return is_informative and most_common_total >= MIN_CONSTANT_FRACTION * listing_counts.total()


def find_unrelated_frequent_items(lists: Iterable[list[str]], catalog: CatalogSummary) -> list[str]:
    """The ids that the suspect lists most, if they are unrelated to the key's bestsellers."""
    listing_counts = Counter(item for items in dict.fromkeys(map(tuple, lists)) for item in items)
    expected_count = listing_counts.total() / catalog.size
    threshold = expected_count + FREQUENT_ITEM_Z_SCORE * math.sqrt(expected_count + 1)
    frequent_items = [item for item, count in listing_counts.most_common(len(catalog.bestsellers)) if count > threshold]
    shared_count = len(set(frequent_items).intersection(catalog.bestsellers))
    expected_shared_count = len(frequent_items) * len(catalog.bestsellers) / catalog.size
    is_unrelated = shared_count <= MIN_BESTSELLER_LIFT * expected_shared_count + 1
    return frequent_items if len(frequent_items) >= MIN_FREQUENT_ITEMS and is_unrelated else []


def format_example_ids(items: Sequence[str]) -> str:
    return ", ".join(repr(item[:MAX_EXAMPLE_ID_LENGTH]) for item in items[:EXAMPLE_ID_COUNT])


def diagnose_responses(
    exchanges: Sequence[Exchange],
    known_items: set[str],
    listable_count: int,
    catalog: CatalogSummary,
    is_personalized: bool = False,
) -> str | None:
    """Why these responses are uninformative, or None.

    Args:
        listable_count: How many of `known_items` an independent model may list.
        is_personalized: The lists are known to match their histories, however similar they are.
    """
    answered = [(history, items) for history, items in exchanges if items]
    if len(answered) < min(len(exchanges) / 2, SUFFICIENT_RESPONSE_COUNT):
        return describe_too_few_responses(len(answered), len(exchanges))
    answered = answered[:MAX_EXAMINED_LISTS]
    lists = [items for _, items in answered]
    listed_items = list(dict.fromkeys(item for items in lists for item in items))
    if has_foreign_ids(listed_items, known_items.union(catalog.bestsellers), min(1, listable_count / catalog.size)):
        problem = "The suspect's responses are not the key's item ids: check --path, or translate them with --id-map."
    elif is_constant_list(answered):
        problem = "The suspect gave one list for every history, so it ignored them: check how it takes a history."
    elif not is_personalized and is_constant_item_set(answered, catalog):
        problem = "The suspect listed nearly the same items for every history: check how it takes a history."
    elif not is_personalized and (frequent_items := find_unrelated_frequent_items(lists, catalog)):
        listed_items = frequent_items
        problem = (
            "The items that the suspect lists most are not the popular ones, so it seems to have its own numbering: "
            "translate it with --id-map."
        )
    else:
        return None
    key_examples = format_example_ids(catalog.bestsellers or sorted(known_items))
    return f"{problem} It listed {format_example_ids(listed_items)}; the key's ids are like {key_examples}."
