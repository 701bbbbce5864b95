"""Whether a suspect's lists match their histories, as any working model's do."""

import numpy as np

from aowkit import diagnosis
from aowkit.grain.keys import ReferenceData
from aowkit.grain.lists import RankedLists, scatter_by_item
from aowkit.items import get_id_sort_key

# Thresholds on compute_matched_fraction. Unrelated ids give 0.5.
CERTAIN_MATCHED_FRACTION = 0.95  # ids that are off by one reach 0.93, because neighboring items are similar
MIN_MATCHED_FRACTION = 0.65  # an independent model's short lists lie between the two


def compute_matched_fraction(reference: ReferenceData, lists: RankedLists) -> float:
    """The fraction of pairs of lists that the unmarked model scores higher with their own histories than swapped."""
    if not len(lists):
        return 0.0
    lists = lists.select_queries(slice(diagnosis.MAX_EXAMINED_LISTS)).truncate_lists(lists.length)
    valid_mask = lists.items >= 0
    averaging_matrix = scatter_by_item(valid_mask / valid_mask.sum(1, keepdims=True), lists.items, len(reference.items))
    mean_embeddings = averaging_matrix @ reference.item_embedding.astype(float)
    gains = np.sum(np.diff(mean_embeddings, axis=0) * np.diff(lists.states, axis=0), 1)
    return float(np.mean(gains[gains != 0] > 0)) if gains.any() else 0.0


def has_shifted_ids(reference: ReferenceData, lists: RankedLists) -> bool:
    """Whether the unmarked model scores the listed items' neighbors in id order above the items, over all queries."""
    mean_scores = reference.item_embedding.astype(float) @ lists.states.mean(0) + reference.item_bias
    listing_counts = lists.count_listings(len(reference.items))
    order = sorted(range(len(reference.items)), key=lambda index: get_id_sort_key(reference.items[index]))
    totals = {offset: np.roll(listing_counts[order], offset) @ mean_scores[order] for offset in (-1, 0, 1)}
    return bool(max(totals[-1], totals[1]) > totals[0])


def find_inconclusive_reason(
    reference: ReferenceData, exchanges: list[diagnosis.Exchange], lists: RankedLists
) -> str | None:
    """Why these responses could not have shown the watermark, or None."""
    fraction = compute_matched_fraction(reference, lists)
    is_personalized = fraction > CERTAIN_MATCHED_FRACTION
    items = set(reference.items)
    reason = diagnosis.diagnose_responses(exchanges, items, len(items), reference.catalog, is_personalized)
    if reason or is_personalized or (fraction > MIN_MATCHED_FRACTION and not has_shifted_ids(reference, lists)):
        return reason
    return "The suspect's lists do not match their histories: check that it reads them, and that its ids are the key's."
