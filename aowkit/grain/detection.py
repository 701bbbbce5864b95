"""The hypothesis test for a grain key. docs/evidence.md has the argument.

fit.py turns the suspect's lists into a weight for each of the key's signs, without seeing them. If the suspect is
independent of the signs, their weighted sum is close to 0.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aowkit.diagnosis import Exchange, describe_partial_check
from aowkit.evidence import DISPUTE_ALPHA, Evidence, QueryCounts, QueryFunction, create_evidence
from aowkit.grain.diagnosis import find_inconclusive_reason
from aowkit.grain.fit import FitResult, fit_suspect
from aowkit.grain.keys import ROUND_SIZES, GrainKey, ReferenceData
from aowkit.grain.lists import RankedLists, encode_responses

FITTED_FRACTIONS = (1, 0.1, 0.01, 0.001)  # of the responses, taking those most like the unmarked model's
MIN_FITTED_RESPONSES = 20
BAND_COUNT = 4  # of directions, from weak to strong. Each attack spares different ones
POPULAR_FRACTION = 1 / 3  # of the items; an attacker can invert the rare ones' grain
TEST_COUNT = len(ROUND_SIZES) * len(FITTED_FRACTIONS) * 2 * 2  # whole lists or heads; all items or the popular ones
MIN_JUMP_Z_SCORE = 3


@dataclass
class TestStatistic:
    """The best result for one key, over the rounds so far."""

    log10_p: float = 0.0
    log10_dispute_p: float = 0.0
    z_score: float = 0.0


def compute_rank_similarity(lists: RankedLists, scores: np.ndarray) -> np.ndarray:
    """For each list, minus the mean log ratio between its items' ranks and those that `scores` would give them."""
    valid_mask = lists.items >= 0
    expected_ranks = np.where(valid_mask, -scores, np.inf).argsort(1).argsort(1)[:, : lists.length] + 1
    is_listed = valid_mask[:, : lists.length]
    distances = np.abs(np.log(expected_ranks / np.maximum(is_listed.cumsum(1), 1)))
    return -(distances * is_listed).sum(1) / is_listed.sum(1)


def estimate_reranked_length(lists: RankedLists) -> int:
    """A reranker orders only the head of a list. Its worst item comes last there, and then the scores jump back up."""
    listed = lists.truncate_lists(lists.length)
    is_valid_pair = (listed.items[:, 1:] >= 0) & (listed.items[:, :-1] >= 0)
    differences = np.where(is_valid_pair, np.diff(listed.scores), 0)
    z_scores = np.nan_to_num(differences.sum(0) / np.linalg.norm(differences, axis=0))
    return int(z_scores.argmax()) + 1 if z_scores.max(initial=0) > MIN_JUMP_Z_SCORE else lists.length


def iter_fits(reference: ReferenceData, lists: RankedLists) -> Iterator[FitResult]:
    """Another model may serve most queries, or may retrieve the items that the copy orders."""
    full_fit = fit_suspect(reference, lists)
    # The copy's responses are like the unmarked model's, and unlike the suspect's typical ones.
    order = np.argsort(compute_rank_similarity(lists, full_fit.scores) - compute_rank_similarity(lists, lists.scores))
    for fraction in FITTED_FRACTIONS:
        response_count = round(fraction * len(order))
        if response_count >= MIN_FITTED_RESPONSES:
            selected = lists.select_queries(np.sort(order[:response_count]))
            yield full_fit if fraction == 1 else fit_suspect(reference, selected)
            yield fit_suspect(reference, selected.truncate_lists(estimate_reranked_length(selected)))


def compute_test_weights(reference: ReferenceData, lists: RankedLists) -> list[np.ndarray]:
    """The signs' weights in each test of one round."""
    is_popular = reference.item_scales <= np.quantile(reference.item_scales, POPULAR_FRACTION)
    test_weights = []
    for result in iter_fits(reference, lists):
        test_weights += [result.sign_weights, result.sign_weights * is_popular[:, None]]
    return test_weights


def compute_z_score(weights: np.ndarray, signs: np.ndarray) -> float:
    """The square root of the sum, over bands, of (sum(weights x signs) / norm(weights))^2."""
    weights = weights.astype(np.float64)  # which holds the square of any float32
    sums = np.einsum("ij,ij->j", weights, signs)
    squares = np.einsum("ij,ij->j", weights, weights)
    bands = np.array_split(np.arange(len(sums)), BAND_COUNT)
    return math.sqrt(sum(sums[band].sum() ** 2 / squares[band].sum() for band in bands if squares[band].any()))


def compute_log10_p(z_score: float, test_count: int) -> float:
    """Chernoff's bound for a chi-squared sum, which holds for weighted signs too, times `test_count`."""
    ratio = max(1.0, z_score * z_score / BAND_COUNT)
    return min(0.0, math.log10(test_count) + BAND_COUNT / 2 * (math.log(ratio) + 1 - ratio) / math.log(10))


def compute_log10_subset_count(total_count: int, omitted_count: int) -> float:
    """The ways to omit some of the responses: at most (total + 1) x C(total, omitted), or 1 for none."""
    if not omitted_count:
        return 0.0
    log_count = (
        math.lgamma(total_count + 2) - math.lgamma(omitted_count + 1) - math.lgamma(total_count - omitted_count + 1)
    )
    return log_count / math.log(10)


def update_statistic(
    statistic: TestStatistic, z_score: float, test_count: int, round_size: int, absent_count: int, empty_count: int
) -> None:
    """Whoever omits responses could keep the favorable ones, so each way of omitting them counts as a test."""
    log10_p = compute_log10_p(z_score, test_count)
    log10_owner_p = min(0.0, log10_p + compute_log10_subset_count(round_size, absent_count))
    if (log10_owner_p, -z_score) < (statistic.log10_p, -statistic.z_score):
        statistic.log10_p = log10_owner_p
        statistic.z_score = z_score
    log10_dispute_p = log10_p + compute_log10_subset_count(round_size, empty_count)
    statistic.log10_dispute_p = min(statistic.log10_dispute_p, log10_dispute_p)


@np.errstate(all="ignore")  # a key is untrusted input, and the weights are made finite
def compute_evidence(
    keys: Sequence[GrainKey], query_suspect: QueryFunction, alpha: float, test_count: int, max_queries: float
) -> list[Evidence]:
    """Query in growing rounds until every key is beyond dispute. The keys share their reference data."""
    reference = keys[0].reference
    statistics = [TestStatistic() for _ in keys]
    exchanges: list[Exchange] = []
    for round_size in reference.get_round_sizes(max_queries):
        queries = reference.queries[:round_size]
        responses = query_suspect(queries)
        absent_count = sum(query not in responses for query in queries)
        if exchanges and absent_count >= round_size - len(exchanges):  # the file of responses ends here
            break
        exchanges = [(query, responses.get(query, [])) for query in queries]
        empty_count = sum(not response for _, response in exchanges)
        lists = encode_responses(reference, [response for _, response in exchanges])
        if not len(lists):  # more queries would not help
            break
        test_weights = compute_test_weights(reference, lists)
        for key, statistic in zip(keys, statistics, strict=True):
            signs = key.compute_signs()
            z_score = max((compute_z_score(weights, signs) for weights in test_weights), default=0.0)
            total_test_count = TEST_COUNT * key.starting_point_count * test_count
            update_statistic(statistic, z_score, total_test_count, round_size, absent_count, empty_count)
        if max(statistic.log10_dispute_p for statistic in statistics) <= math.log10(min(alpha, DISPUTE_ALPHA)):
            break

    total_count = reference.get_round_sizes()[-1]
    remaining_count = total_count - round_size + absent_count
    reason = None if absent_count else find_inconclusive_reason(reference, exchanges, lists)
    if remaining_count and not reason:
        reason = describe_partial_check(remaining_count, total_count)
    counts = QueryCounts(None, len(exchanges), len(exchanges) - empty_count)
    results = []
    for statistic in statistics:
        observation = f"The suspect's lists and the key's secret signs give z = {statistic.z_score:.1f}"
        log10_ps = statistic.log10_p, statistic.log10_dispute_p
        results.append(create_evidence(*log10_ps, counts, alpha, observation, lambda: reason))
    return results
