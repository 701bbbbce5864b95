"""Estimating what has been added to each item's embedding, from a suspect's lists. Nothing here sees a key's signs.

The suspect is modeled as the unmarked model with offsets, which all start at 0:

    logit = inverse temperature x ((state + offset) . (item_embedding[item] + offset) + item_bias[item] + offset)

A retrained network has other states. Their offset is a linear map of the state, plus a vector for each recent item,
plus a vector for the query. All are fitted to the lists by their Plackett-Luce likelihood.
"""

import math
from typing import NamedTuple

import numpy as np

from aowkit import console
from aowkit.grain.keys import ReferenceData
from aowkit.grain.lists import RECENT_ITEM_COUNT, RankedLists, compute_dot_products, scatter_by_item

RECENCY_DECAY = 0.7  # each recent item changes the state by this fraction of the one after it
EPOCHS = 16
MIN_BATCH_SIZE = 500
ITEMS_PER_BATCH_QUERY = 25  # a step updates every item, so a large catalog gets larger batches
INVERSE_TEMPERATURES = 2 ** np.arange(-4, 5, 0.5, dtype=np.float32)  # the grid, for scores of unit variance
INVERSE_TEMPERATURE_FACTOR = 1.5  # the fit explains part of what looks like noise at first
MIN_RELATIVE_LOGIT = -60  # float32 can still divide by its exponential
HALF_WEIGHT_LISTING_COUNT = 20  # an item that is listed this often has half the weight of one listed everywhere


class FitResult(NamedTuple):
    sign_weights: np.ndarray  # (item_count, width)
    scores: np.ndarray  # as in RankedLists, but the suspect's typical ones: without each query's own offset


class AdagradParameter:
    """The damping keeps an entry near 0 until its gradients add up to about that much."""

    def __init__(self, shape: tuple[int, ...], learning_rate: float, damping: float) -> None:
        self.value = np.zeros(shape, np.float32)
        self.squared_gradients = np.full(shape, damping**2, np.float32)
        self.learning_rate = learning_rate

    def step(self, gradient: np.ndarray, rows: slice = slice(None)) -> None:
        self.squared_gradients[rows] += gradient**2
        self.value[rows] += self.learning_rate * gradient / np.sqrt(self.squared_gradients[rows])


def compute_logit_gradients(logits: np.ndarray, lists: RankedLists) -> np.ndarray:
    """Of the log-likelihood: 1 if an item is listed, less its probability at each rank down to its own."""
    valid_mask = lists.items >= 0
    length = lists.length
    max_logits = logits.max(1, keepdims=True, where=valid_mask, initial=-np.inf)
    exp_logits = valid_mask * np.exp(np.clip(logits - max_logits, MIN_RELATIVE_LOGIT, 0))
    normalizers = exp_logits[:, ::-1].cumsum(1)[:, ::-1][:, :length]  # over all that could still take each rank
    reciprocals = np.divide(1, normalizers, where=valid_mask[:, :length], out=np.zeros_like(normalizers))
    reciprocal_sums = reciprocals.cumsum(1)
    listed_gradients = valid_mask[:, :length] - exp_logits[:, :length] * reciprocal_sums
    return np.hstack([listed_gradients, -exp_logits[:, length:] * reciprocal_sums[:, -1:]])


def fit_inverse_temperature(lists: RankedLists) -> np.float32:
    """The multiple of the unmarked scores that explains the lists best. There the likelihood's derivative is 0."""
    score_std = lists.scores.std(1).mean()
    scores = lists.scores / score_std
    derivatives = [
        abs((compute_logit_gradients(factor * scores, lists) * scores).sum()) for factor in INVERSE_TEMPERATURES
    ]
    return INVERSE_TEMPERATURES[np.argmin(derivatives)] / score_std


def fit_suspect(reference: ReferenceData, lists: RankedLists) -> FitResult:
    """The learning rates and dampings were tuned on attacked copies of ML-1M and Beauty models."""
    sample = lists.select_queries(slice(MIN_BATCH_SIZE))
    inverse_temperature = INVERSE_TEMPERATURE_FACTOR * fit_inverse_temperature(sample)
    state_rms = np.sqrt(np.mean(lists.states**2))
    states = lists.states / state_rms
    item_embedding = reference.item_embedding.astype(np.float32) * (inverse_temperature * state_rms)
    item_bias = reference.item_bias * inverse_temperature
    state_unit = 1 / np.sqrt(item_embedding[sample.items].var(1).sum(1).mean())  # it changes the logits by about 1
    item_count, width = item_embedding.shape
    decays = RECENCY_DECAY ** np.arange(RECENT_ITEM_COUNT) * math.sqrt(1 - RECENCY_DECAY**2)  # of unit norm
    recency_weights = decays.astype(np.float32) * (lists.recent_items >= 0)
    recent_items = scatter_by_item(recency_weights, lists.recent_items, item_count)

    embedding_offsets = AdagradParameter(item_embedding.shape, learning_rate=0.2, damping=40)
    bias_offsets = AdagradParameter(item_bias.shape, learning_rate=0.3, damping=40)
    state_map = AdagradParameter((width, width), learning_rate=0.02, damping=1)
    recent_item_offsets = AdagradParameter(item_embedding.shape, learning_rate=0.3, damping=1)
    query_offsets = AdagradParameter(states.shape, learning_rate=1, damping=10)

    def compute_typical_states(rows: slice) -> np.ndarray:
        offsets = states[rows] @ state_map.value + recent_items[rows] @ recent_item_offsets.value
        return states[rows] + state_unit * offsets

    def compute_logits(suspect_states: np.ndarray, items: np.ndarray) -> np.ndarray:
        products = compute_dot_products(item_embedding + embedding_offsets.value, suspect_states, items)
        return products + (item_bias + bias_offsets.value)[items]

    batch_size = max(MIN_BATCH_SIZE, item_count // ITEMS_PER_BATCH_QUERY)
    batches = [slice(start, start + batch_size) for start in range(0, len(lists), batch_size)]
    for rows in console.iter_with_progress(batches * EPOCHS, f"fitting {len(lists):,} lists"):
        batch = lists.select_queries(rows)
        suspect_states = compute_typical_states(rows) + state_unit * query_offsets.value[rows]
        logit_gradients = compute_logit_gradients(compute_logits(suspect_states, batch.items), batch)
        gradient_matrix = scatter_by_item(logit_gradients, batch.items, item_count)
        state_gradients = state_unit * (gradient_matrix @ (item_embedding + embedding_offsets.value))
        embedding_offsets.step(gradient_matrix.T @ suspect_states)
        bias_offsets.step(gradient_matrix.sum(0))
        state_map.step(states[rows].T @ state_gradients)
        recent_item_offsets.step(recent_items[rows].T @ state_gradients)
        query_offsets.step(state_gradients, rows)
    sign_weights = compute_sign_weights(reference, lists, embedding_offsets.value)
    return FitResult(sign_weights, compute_logits(compute_typical_states(slice(None)), lists.items))


def compute_sign_weights(reference: ReferenceData, lists: RankedLists, embedding_offsets: np.ndarray) -> np.ndarray:
    """The result is finite float32, whatever the key holds."""
    offsets = np.nan_to_num(embedding_offsets).astype(float)
    listing_counts = lists.count_listings(len(offsets))
    # A retrained network moves all items by one linear map of their own embeddings. That part is not grain.
    features = np.column_stack([reference.item_embedding, reference.item_bias, np.ones(len(offsets))])
    features *= (listing_counts / (listing_counts + HALF_WEIGHT_LISTING_COUNT))[:, None]
    if np.count_nonzero(listing_counts) > 2 * features.shape[1]:
        offsets -= features @ np.linalg.lstsq(features.T @ features, features.T @ offsets, rcond=None)[0]
    return np.nan_to_num((offsets * np.sqrt(np.abs(reference.item_scales))[:, None]).astype(np.float32))
