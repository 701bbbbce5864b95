"""A suspect's responses as arrays, beside the unmarked model's scores for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from aowkit.grain.keys import ReferenceData
from aowkit.items import ItemIndex

MAX_LIST_LENGTH = 200
UNLISTED_CANDIDATE_COUNT = 100  # a listed item competes with those below it, and with so many of the best unlisted
RECENT_ITEM_COUNT = 16
SCORES_PER_CHUNK = 2**21
QUERIES_PER_CHUNK = 32  # so that their rows of the embedding stay in the cache


@dataclass(frozen=True)
class RankedLists:
    """-1 stands for no item."""

    states: np.ndarray  # (query_count, width)
    recent_items: np.ndarray  # (query_count, RECENT_ITEM_COUNT) of the history, the last one first
    items: np.ndarray  # (query_count, length + candidate_count) the listed items in order, then unlisted candidates
    scores: np.ndarray  # the unmarked model's, for `items`
    length: int

    def __len__(self) -> int:
        return len(self.items)

    def select_queries(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.states[rows], self.recent_items[rows], self.items[rows], self.scores[rows], self.length)

    def truncate_lists(self, length: int) -> Self:
        """The first items of each list, without unlisted candidates."""
        return replace(self, items=self.items[:, :length], scores=self.scores[:, :length], length=length)

    def count_listings(self, item_count: int) -> np.ndarray:
        listed_items = self.items[:, : self.length]
        return np.bincount(listed_items[listed_items >= 0], minlength=item_count)


def compute_dot_products(item_embedding: np.ndarray, states: np.ndarray, items: np.ndarray) -> np.ndarray:
    """states[query] . item_embedding[items[query, column]]"""
    chunks = (slice(start, start + QUERIES_PER_CHUNK) for start in range(0, len(items), QUERIES_PER_CHUNK))
    return np.concatenate([item_embedding.take(items[chunk], 0) @ states[chunk, :, None] for chunk in chunks])[..., 0]


def scatter_by_item(values: np.ndarray, items: np.ndarray, item_count: int) -> csr_array:
    """From (query_count, columns) values to a (query_count, item_count) matrix. The value at item -1 must be 0."""
    row_offsets = np.arange(0, items.size + 1, items.shape[1])
    return csr_array((values.ravel(), np.maximum(items, 0).ravel(), row_offsets), (len(items), item_count))


def find_unlisted_candidates(
    reference: ReferenceData, states: np.ndarray, listed_items: np.ndarray, excluded_items: Sequence[np.ndarray]
) -> np.ndarray:
    """For each query, the unmarked model's best items that the suspect did not list.

    Only items that it lists for some query are candidates, so it may lack or filter any.
    """
    served_items = np.unique(listed_items[listed_items >= 0])
    column_by_item = np.full(len(reference.items) + 1, len(served_items))  # an extra column for all other items
    column_by_item[served_items] = np.arange(len(served_items))
    served_embedding = reference.item_embedding.astype(np.float32)[np.append(served_items, 0)]
    served_bias = np.append(reference.item_bias[served_items], np.float32(-np.inf))
    candidate_count = min(UNLISTED_CANDIDATE_COUNT, len(served_bias))
    candidates = np.empty((len(states), candidate_count), int)
    chunk_count = math.ceil(len(states) * len(served_bias) / SCORES_PER_CHUNK)
    for rows in np.array_split(np.arange(len(states)), chunk_count):
        scores = states[rows] @ served_embedding.T + served_bias
        for row, row_scores in zip(rows.tolist(), scores, strict=True):
            row_scores[column_by_item[excluded_items[row]]] = -np.inf
            row_scores[column_by_item[listed_items[row]]] = -np.inf
        best_columns = np.argpartition(scores, -candidate_count)[:, -candidate_count:]
        is_eligible = np.take_along_axis(scores, best_columns, 1) > -np.inf
        candidates[rows] = np.where(is_eligible, np.append(served_items, -1)[best_columns], -1)
    return candidates


def encode_responses(reference: ReferenceData, responses: Sequence[list[str]]) -> RankedLists:
    """The responses to the key's first queries, without unknown items, and without the lists that are then empty."""
    index = ItemIndex(reference.items)
    length = min(MAX_LIST_LENGTH, max(1, *map(len, responses)))
    listed_items = np.full((len(responses), length), -1)
    recent_items = np.full((len(responses), RECENT_ITEM_COUNT), -1)
    histories = [reference.events[start:end] for start, end in reference.spans[: len(responses)]]
    is_seen = np.zeros(listed_items.shape, bool)
    for row, (response, history) in enumerate(zip(responses, histories, strict=True)):
        seen_items = set(history.tolist())
        listed_items[row, : len(response)] = list(map(index.__getitem__, response[:length]))
        is_seen[row] = [item in seen_items for item in listed_items[row].tolist()]
        recent_items[row, : len(history)] = history[::-1][:RECENT_ITEM_COUNT]
    # Services treat seen items in their own ways, so those are ignored, unless the suspect lists little else.
    if is_seen.sum() > (listed_items >= 0).sum() / 2:
        excluded_items = [history[:0] for history in histories]
    else:
        excluded_items = histories
        listed_items[is_seen] = -1

    states = reference.states[: len(responses)].astype(np.float32)
    items = np.hstack([listed_items, find_unlisted_candidates(reference, states, listed_items, excluded_items)])
    scores = (
        compute_dot_products(reference.item_embedding.astype(np.float32), states, items) + reference.item_bias[items]
    )
    nonempty_rows = np.flatnonzero((listed_items >= 0).any(1))
    return RankedLists(states, recent_items, items, scores, length).select_queries(nonempty_rows)
