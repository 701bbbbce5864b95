"""Initializing the fast profile's student on sparse data, so that items that are listed together start alike.

The embeddings are the leading eigenvectors of the items' pointwise mutual information, as Levy and Goldberg (2014)
compute them for words. Training would need another epoch or more to find the same.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from aowkit.nn.base import Recommender
from aowkit.nn.sequences import Sequences

PAIRS_PER_LIST = 50  # a history's last item is paired with this many of the best items on its list
MAX_PAIRS = 2**21  # sorting more takes longer than it saves
SUBSPACE_ITERATIONS = 8
EMBEDDING_STD = 0.3  # a student needs large scores to clear its margins
RANDOM_INIT_WEIGHT = 0.3  # separates items that have the same neighbors, or none
MIN_RELATIVE_VARIANCE = 1e-6  # weaker directions are rounding errors


@torch.no_grad()
def initialize_from_lists(student: Recommender, histories: Sequences, lists: Tensor) -> None:
    """`lists` has the victim's list for each history."""
    stride = math.ceil(len(lists) * PAIRS_PER_LIST / MAX_PAIRS)
    last_items = histories.get_last_items()[::stride, None]
    last_items, listed_items = torch.broadcast_tensors(last_items, lists[::stride, :PAIRS_PER_LIST].long())
    pairs = torch.stack([last_items.flatten(), listed_items.flatten()])
    width = student.config.width
    vectors = compute_spectral_embedding(pairs, student.item_count, width) * EMBEDDING_STD * math.sqrt(width)
    student.item_embedding.mul_(RANDOM_INIT_WEIGHT).add_(vectors.to(student.table.device))
    student.item_bias.mul_(RANDOM_INIT_WEIGHT)


def compute_spectral_embedding(pairs: Tensor, item_count: int, width: int) -> Tensor:
    """From (2, pair_count) item indices to (item_count, width) unit vectors. An item in no pair gets zeros."""
    symmetric_pairs = torch.cat([pairs, pairs.flip(0)], 1)
    flat_indices, pair_counts = (symmetric_pairs[0] * item_count + symmetric_pairs[1]).unique(return_counts=True)
    rows = flat_indices // item_count
    columns = flat_indices % item_count
    item_totals = torch.bincount(symmetric_pairs[0], minlength=item_count).float()
    expected_counts = item_totals[rows] * item_totals[columns] / item_totals.sum()
    mutual_information = torch.log1p(pair_counts / expected_counts)

    vectors = torch.randn(item_count, width)
    row_offsets = torch.searchsorted(rows, torch.arange(item_count))
    for _ in range(SUBSPACE_ITERATIONS):  # embedding_bag multiplies by the sparse matrix
        product = F.embedding_bag(columns, vectors, row_offsets, mode="sum", per_sample_weights=mutual_information)
        vectors = orthonormalize_columns(product)
    return F.normalize(vectors)


def orthonormalize_columns(vectors: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(vectors.T @ vectors)
    is_significant = variances > MIN_RELATIVE_VARIANCE * variances.max()
    return vectors @ (directions * torch.where(is_significant, variances.rsqrt(), 0))
