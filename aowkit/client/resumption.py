"""Resuming a check from its transcript, and only with the service that produced it."""

import itertools
import math
import statistics
from collections.abc import Mapping

from aowkit import console
from aowkit.client.retrying import RetryingClient
from aowkit.console import InputError
from aowkit.items import History

QUICK_SAMPLE_SIZE = 8  # queries that are repeated first
FULL_SAMPLE_SIZE = 24  # queries that are each repeated twice, if the first lists differ
MIN_RELATIVE_OVERLAP = 0.8  # of the overlap between two of the service's current lists for one query
HEAD_LENGTH = 10  # long lists of two models overlap more than their first items do


def compute_overlaps(pairs: list[tuple[list[str], list[str]]]) -> list[float]:
    """The mean fraction of items that two lists share: among their first items, and among all of them."""

    def compute_overlap(first: list[str], second: list[str]) -> float:
        return len(set(first) & set(second)) / max(len(first), len(second))

    return [
        statistics.fmean(compute_overlap(first[:length], second[:length]) for first, second in pairs)
        for length in (HEAD_LENGTH, None)
    ]


def is_same_service(client: RetryingClient) -> bool:
    """Whether the service's lists overlap the recorded ones about as much as they overlap each other."""
    recorded = client.transcript.responses
    histories = list({tuple(items): history for history, items in recorded.items() if items}.values())
    if not histories:
        return True

    def select_sample(size: int) -> list[History]:
        return histories[:: math.ceil(len(histories) / size)]

    pairs = [(recorded[history], client.fetch_list(history)) for history in select_sample(QUICK_SAMPLE_SIZE)]
    if min(compute_overlaps(pairs)) >= MIN_RELATIVE_OVERLAP:
        return True

    triples = [
        (recorded[history], client.fetch_list(history), client.fetch_list(history))
        for history in select_sample(FULL_SAMPLE_SIZE)
    ]
    answered = list(filter(all, triples))
    if len(answered) <= len(triples) / 4:
        return False
    past_overlaps = compute_overlaps([(past, current) for past, *repeats in answered for current in repeats])
    current_overlaps = compute_overlaps([(first, second) for _, first, second in answered])
    return all(
        past >= MIN_RELATIVE_OVERLAP * current for past, current in zip(past_overlaps, current_overlaps, strict=True)
    )


def resume_check(client: RetryingClient, path: str, successors: Mapping[History, History]) -> None:
    """`successors` maps a query to the one that reveals its target, after which it must not be sent again."""
    transcript = client.transcript
    transcript.reopen_file(path)
    if not is_same_service(client):
        raise InputError(
            f"{client.name}'s lists overlap those in {path} too little, so it may be another service. "
            "Try later if it is down, or start a new check; --lists still replays that file"
        )
    responses = transcript.responses
    # Repeating every refusal could use up each day's quota. But the last ones may have been an outage.
    final_refusals = itertools.takewhile(lambda history: not responses[history], reversed(responses))
    candidates = {*transcript.failed_queries, *final_refusals}
    client.retry_queries = {history for history in candidates if successors.get(history) not in responses}
    console.log_message(f"resuming after {len(responses) - len(client.retry_queries):,} responses")
