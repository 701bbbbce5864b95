"""The hypothesis test for keys made of probes. docs/evidence.md has the argument."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, cycle, islice

from aowkit import diagnosis
from aowkit.evidence import Evidence, QueryCounts, Responses, create_evidence
from aowkit.items import History, ItemIndex
from aowkit.keys import Key
from aowkit.keystore import hash_json
from aowkit.probes import Probe

BETTING_FRACTIONS = [step / 20 for step in range(1, 21)]
CONTEXT_LENGTHS = range(10, 13)  # items before a probe's history; real services give shorter histories a popular list

ProbeResponse = tuple[Probe, list[str]]


def compute_e_value(probe: Probe, response: Sequence[str]) -> float:
    """M times the target's fraction of the weight on listed candidates. Its mean over the draw is at most 1."""
    if not response:
        return 0.0
    candidates = set(probe.candidates)
    weights = {item: 1 / rank for rank, item in enumerate(response, 1) if item in candidates}
    return len(candidates) * weights.get(probe.target, 0) / sum(weights.values()) if weights else 1.0


def combine_e_values(e_values: Sequence[float]) -> float:
    """log E, where E is the mean over betting fractions t of the product of (1 - t + t x) over the e-values x."""

    def compute_log_product(fraction: float) -> float:
        factors = [1 - fraction + fraction * e_value for e_value in e_values]
        return sum(math.log(factor) if factor else -math.inf for factor in factors)

    log_products = list(map(compute_log_product, BETTING_FRACTIONS))
    largest = max(log_products)
    return largest + math.log(statistics.fmean(math.exp(log_product - largest) for log_product in log_products))


def compute_log10_p(e_values: Sequence[float], test_count: int) -> float:
    """Ville's inequality gives p = 1 / E, and the Bonferroni correction multiplies it by `test_count`."""
    return min(0.0, math.log10(test_count) - combine_e_values(e_values) / math.log(10))


def prepend_contexts(probes: Sequence[Probe]) -> list[History]:
    """Each history of one step, after related items: those that the oracle ranks next for another probe.

    It uses only histories and candidates, which the draws depend on, so it cannot be chosen to suit the targets.
    """
    source_probes = probes[: math.ceil(len(probes) / 2)]  # in a spread key, those with popular items
    histories = []
    for probe in probes:
        excluded_items = {*probe.history, *probe.candidates}
        length_draw, first_source = divmod(
            int.from_bytes(hash_json(["aow-context", probe.history])), len(source_probes)
        )
        length = CONTEXT_LENGTHS[length_draw % len(CONTEXT_LENGTHS)]
        sources = (*source_probes[first_source:], *probes)
        context: dict[str, None] = {}
        for item in chain.from_iterable((*source.history, *source.candidates) for source in sources):
            if item not in excluded_items:
                context[item] = None
            if len(context) == length:
                break
        padded_context = islice(cycle(context), max(len(context), CONTEXT_LENGTHS[0]))  # a tiny catalog repeats some
        histories.append((*padded_context, *probe.history))
    return histories


def get_query_sets(key: Key) -> list[list[History]]:
    """The ways to send a key's probes: as they are, and, except for the paper's key, after a context."""
    plain_queries = [probe.history for probe in key.probes]
    if key.scheme == "paper":
        return [plain_queries]
    return [plain_queries, [history for step in key.steps for history in prepend_contexts(step)]]


def pair_with_responses(step: Sequence[Probe], responses: Sequence[list[str]]) -> list[ProbeResponse]:
    """Each probe of a step with its response, in which ids such as "7.0" are written as the candidates are."""
    items = list({item for probe in step for item in (*probe.history, *probe.candidates)})
    index = ItemIndex(items)

    def canonicalize_ids(response: list[str]) -> list[str]:
        return list(dict.fromkeys(item if index[item] < 0 else items[index[item]] for item in response))

    return list(zip(step, map(canonicalize_ids, responses), strict=True))


def find_test_weakness(drawn: list[ProbeResponse], counts: QueryCounts, alpha: float, test_count: int) -> str | None:
    """Why the probes with `drawn` targets could not have reached `alpha`, or None."""
    best_possible_p = 10 ** compute_log10_p([len(probe.candidates) for probe, _ in drawn], test_count)
    if best_possible_p > alpha:
        return (
            f"This key cannot give p below {best_possible_p:.1e}, and alpha is {alpha:g}: "
            "watermark the model with a longer key or the spread scheme."
        )
    best_answered_e_values = [len(probe.candidates) if response else 0 for probe, response in drawn]
    if 10 ** compute_log10_p(best_answered_e_values, test_count) > alpha:
        return diagnosis.describe_too_few_responses(counts.answered, counts.probes)
    for offset in -1, 1:
        e_values = [compute_e_value(probe, diagnosis.shift_ids(response, offset)) for probe, response in drawn]
        if 10 ** compute_log10_p(e_values, test_count) <= alpha:
            return "The suspect lists ids next to the targets, so its numbering is off by one: use --id-map."
    return None


def test_query_set(key: Key, queries: list[History], responses: Responses, alpha: float, test_count: int) -> Evidence:
    remaining_responses = (responses.get(query, []) for query in queries)
    steps = [pair_with_responses(step, list(islice(remaining_responses, len(step)))) for step in key.steps]
    drawn_steps = [step for step, is_picked in zip(steps, key.is_picked, strict=True) if not is_picked]
    e_values_by_step = [[compute_e_value(probe, response) for probe, response in step] for step in drawn_steps]
    log10_p = compute_log10_p(list(chain.from_iterable(e_values_by_step)), test_count)
    # An accuser can forge a sequence one step at a time, so a dispute counts only the best single step.
    step_log10_ps = [compute_log10_p(e_values, test_count * len(key.steps)) for e_values in e_values_by_step]

    pairs = list(chain.from_iterable(steps))
    lists = [response for _, response in pairs]
    hit_count = sum(probe.target in response for probe, response in pairs)
    counts = QueryCounts(hit_count, len(pairs), sum(map(bool, lists)))

    def find_inconclusive_reason() -> str | None:
        if weakness := find_test_weakness(list(chain.from_iterable(drawn_steps)), counts, alpha, test_count):
            return weakness
        listable_count = 0 if key.scheme == "paper" else len(key.known_items)  # no model lists the bottom M
        exchanges = list(zip(queries, lists, strict=True))
        return diagnosis.diagnose_responses(exchanges, key.known_items, listable_count, key.catalog)

    observation = f"The suspect listed {hit_count} of {len(pairs)} secret targets"
    log10_dispute_p = min(step_log10_ps, default=0.0)
    return create_evidence(log10_p, log10_dispute_p, counts, alpha, observation, find_inconclusive_reason)


def compute_evidence(key: Key, responses: Responses, alpha: float, test_count: int) -> Evidence:
    """From the better set of queries, with p multiplied by `test_count` and by the number of sets that were sent."""
    plain_queries, *other_sets = get_query_sets(key)
    sent_sets = [plain_queries] + [queries for queries in other_sets if not responses.keys().isdisjoint(queries)]
    results = [test_query_set(key, queries, responses, alpha, test_count * len(sent_sets)) for queries in sent_sets]
    best = min(results, key=lambda evidence: (evidence.verdict == "inconclusive", evidence.log10_p_value))
    all_queries = set(plain_queries).union(*other_sets)
    remaining_count = sum(query not in responses for query in all_queries)
    if best.verdict == "not-detected" and remaining_count:
        message = diagnosis.describe_partial_check(remaining_count, len(all_queries))
        return replace(best, verdict="inconclusive", message=message)
    return best
