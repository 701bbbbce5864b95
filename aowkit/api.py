"""What `import aow` offers beyond the paper, for keys of every kind. Only grain needs numpy, so it is imported late."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from aowkit import probe_detection
from aowkit.console import InputError
from aowkit.evidence import ALPHA, TOP_K, Evidence, QueryFunction, Responses
from aowkit.items import History, normalize_response, to_item_id
from aowkit.keys import Key
from aowkit.keystore import WatermarkKey, create_secret

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from aowkit.grain.keys import GrainKey

Recommend = Callable[[list[str]], Iterable[Any] | None]  # a history's recommended item ids, best first


def mark(
    items: Sequence[str | int],
    counts: Sequence[int] | np.ndarray | Mapping[Any, int],
    table: ArrayLike,
    states: Callable[[list[list[str]]], ArrayLike],
    bias: ArrayLike | None = None,
    *,
    served: ArrayLike | None = None,
    mean_length: float = 30,
    strength: float = 1.0,
    logits: bool = False,
    states_with: Callable[[np.ndarray, list[list[str]]], ArrayLike] | None = None,
    like: WatermarkKey | None = None,
    seed: int | None = None,
) -> tuple[GrainKey, np.ndarray]:
    """Add grain to a model that scores state . table[i] + bias[i]. Returns the key and the watermarked table.

    `table` is the item embedding matrix. `states(histories)` gives the unmarked model's states, one row for each
    history of text ids. docs/library.md explains the rest. A `seed` replaces the random secret, so use one only for
    experiments.
    """
    from aowkit.grain import design

    if not 0 < strength < math.inf or not 1 <= mean_length < math.inf:
        raise InputError(f"strength={strength} must be above 0, and mean_length={mean_length} at least 1")
    counts = [counts[item] for item in items] if isinstance(counts, Mapping) else counts
    model = design.create_scoring_model([to_item_id(item) for item in items], counts, table, bias, states)
    if like is None:
        options = design.DesignOptions(strength, logits, mean_length, served, states_with)
        key = design.create_key(model, options, create_secret(seed))
    elif strength == 1:
        key = design.create_licensee_key(model, like, create_secret(seed))
    else:
        raise InputError(f"strength={strength} has no effect with like=, whose key sets the strength")
    return key, design.add_to_items(model, key.reference.items, key.compute_grain())


def split_by_kind(keys: Iterable[WatermarkKey]) -> tuple[dict[int, Key], list[dict[int, GrainKey]]]:
    """The keys by their index: those made of probes, and the grain keys in groups that share their queries."""
    probe_keys = {}
    grain_groups: dict[str, dict[int, GrainKey]] = defaultdict(dict)
    for index, key in enumerate(keys):
        if isinstance(key, Key):
            probe_keys[index] = key.select_probe_steps()
        else:
            grain_key = cast("GrainKey", key)
            grain_groups[grain_key.reference.content_hash][index] = grain_key
    return probe_keys, list(grain_groups.values())


def get_probe_queries(keys: Iterable[WatermarkKey]) -> list[History]:
    """A sequence's later steps reveal its earlier targets, so they come later."""
    queries_by_step: dict[int, list[History]] = defaultdict(list)
    for key in split_by_kind(keys)[0].values():
        step_indices = [step_index for step_index, step in enumerate(key.steps) for _ in step]
        for step_index, *histories in zip(step_indices, *probe_detection.get_query_sets(key), strict=True):
            queries_by_step[step_index] += histories
    return list(dict.fromkeys(query for step_index in sorted(queries_by_step) for query in queries_by_step[step_index]))


def get_successor_queries(keys: Iterable[WatermarkKey]) -> dict[History, History]:
    """For each query of a sequence, the next one. Once that has been sent, the suspect has seen the target."""
    successors: dict[History, History] = {}
    for key in split_by_kind(keys)[0].values():
        for histories in probe_detection.get_query_sets(key):
            successors |= dict(zip(histories, histories[len(key.steps[0]) :], strict=False))
    return successors


def get_grain_query_budget(keys: Sequence[WatermarkKey], max_queries: int | None) -> float:
    """The queries that each group of grain keys may send. The probes come first, and the groups share the rest."""
    if max_queries is None:
        return math.inf
    probe_count = len(get_probe_queries(keys))
    _, groups = split_by_kind(keys)
    first_round_sizes = [key.reference.get_round_sizes()[0] for group in groups for key in group.values()]
    min_queries = probe_count + len(groups) * max(first_round_sizes, default=0)
    if max_queries < min_queries:
        raise InputError(f"a check of these keys needs at least {min_queries} queries, not {max_queries}")
    return (max_queries - probe_count) / max(1, len(groups))


def queries(keys: Iterable[WatermarkKey], *, max_queries: int | None = None) -> list[History]:
    """The histories to send, in order, and each once."""
    keys = list(keys)
    histories = get_probe_queries(keys)
    budget = get_grain_query_budget(keys, max_queries)
    for group in split_by_kind(keys)[1]:
        reference = next(iter(group.values())).reference
        histories += reference.queries[: reference.get_round_sizes(budget)[-1]]
    return list(dict.fromkeys(histories))


def check_keys(
    keys: Sequence[WatermarkKey],
    query_suspect: QueryFunction,
    alpha: float = ALPHA,
    max_queries: int | None = None,
    test_count: int = 1,
) -> list[Evidence]:
    """Each key's evidence, with p multiplied by their number and by `test_count`. A query may be repeated."""
    if not 0 < alpha < 1:
        raise InputError(f"alpha={alpha} must lie between 0 and 1")
    for key in keys:
        key.check_integrity()
    test_count *= len(keys)
    budget = get_grain_query_budget(keys, max_queries)
    probe_keys, grain_groups = split_by_kind(keys)
    responses = query_suspect(get_probe_queries(keys))
    results = {
        index: probe_detection.compute_evidence(key, responses, alpha, test_count) for index, key in probe_keys.items()
    }
    for group in grain_groups:
        from aowkit.grain import detection

        group_results = detection.compute_evidence(list(group.values()), query_suspect, alpha, test_count, budget)
        results |= zip(group, group_results, strict=True)
    return [results[index] for index in range(len(keys))]


def cache_responses(recommend_batch: Callable[[list[History]], Iterable[Any]], top_k: int) -> QueryFunction:
    """From a function of many histories to one that sends each history only once."""
    if top_k < 1:
        raise InputError(f"top_k={top_k} must be at least 1")
    responses: dict[History, list[str]] = {}

    def query_suspect(histories: Sequence[History]) -> Responses:
        if pending := [history for history in dict.fromkeys(histories) if history not in responses]:
            for history, response in zip(pending, recommend_batch(pending), strict=True):
                responses[history] = normalize_response(response, top_k)
        return responses

    return query_suspect


def trace(
    keys: Sequence[WatermarkKey],
    recommend: Recommend,
    top_k: int = TOP_K,
    alpha: float = ALPHA,
    *,
    max_queries: int | None = None,
) -> list[Evidence]:
    """Check a suspect for several keys, one per licensee. A KeyError from `recommend` means that it has no list."""

    def get_response(history: History) -> Iterable[Any] | None:
        try:
            return recommend(list(history))
        except KeyError:
            return None

    return check_keys(keys, cache_responses(lambda histories: map(get_response, histories), top_k), alpha, max_queries)


def verify(
    key: WatermarkKey,
    recommend: Recommend,
    top_k: int = TOP_K,
    alpha: float = ALPHA,
    *,
    max_queries: int | None = None,
) -> Evidence:
    """Check a suspect, `recommend(history)`, for one key."""
    return trace([key], recommend, top_k, alpha, max_queries=max_queries)[0]


def judge(
    key: WatermarkKey, replies: Mapping[History, Any], top_k: int = TOP_K, alpha: float = ALPHA, keys: int = 1
) -> Evidence:
    """Test responses that you already have. `keys` is how many keys are being tried on this suspect."""
    if top_k < 1:
        raise InputError(f"top_k={top_k} must be at least 1")
    responses = {history: normalize_response(response, top_k) for history, response in replies.items()}
    return check_keys([key.align_to_queries(responses)], lambda _: responses, alpha, test_count=keys)[0]
