"""Serving rules: what an owner or an attacker puts between a model's scores and its lists.

A rule changes `scores`, (history_count, item_count), in place. A history's list never depends on the other histories.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aowkit.nn import query_detector
from aowkit.nn.scorer import Scorer
from aowkit.nn.sequences import Sequences

EXCLUDED_SCORE = -math.inf  # of an item that is not served
DEMOTION_OFFSET = -1e6  # added to a score, it ranks an item below all ordinary ones
LEHMER_MODULUS = 2**31 - 1
LEHMER_MULTIPLIER = 48271

RuleSetting = int | float | Tensor | query_detector.ClassifierWeights | None


class Rule(NamedTuple):
    name: str  # a key of RULES
    setting: RuleSetting = None
    other: Scorer | None = None  # a second model with the same items

    def get_number(self) -> float:
        assert isinstance(self.setting, int | float)
        return self.setting

    def compute_other_scores(self, histories: Sequences) -> Tensor:
        assert self.other is not None
        return self.other.compute_scores(histories)


def compute_popularity_scores(counts: Tensor) -> Tensor:
    """Minus each item's rank by popularity, so that no two scores tie."""
    return -counts.argsort(descending=True, stable=True).argsort().float()


def hash_integers(values: Tensor) -> Tensor:
    """Pseudorandom integers below LEHMER_MODULUS."""
    return (values * LEHMER_MULTIPLIER % LEHMER_MODULUS) ** 2 % LEHMER_MODULUS


def exclude_seen_items(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    scores[torch.repeat_interleave(histories.lengths), histories.flatten()] = EXCLUDED_SCORE


def serve_popular_items(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """A history of under `setting` items gets the most popular ones."""
    scores[histories.lengths < rule.get_number()] = compute_popularity_scores(service.counts).to(scores.device)


def block_item_pairs(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """Row i of `setting` has the items that are demoted after item i, padded with -1."""
    assert isinstance(rule.setting, Tensor)
    rows = (histories.lengths > 0).nonzero()
    blocked_items = rule.setting.to(scores.device)[histories[rows[:, 0]].get_last_items()]
    offsets = torch.where(blocked_items >= 0, DEMOTION_OFFSET, 0.0)
    scores.index_put_((rows, blocked_items.clamp(min=0)), offsets, accumulate=True)


def shuffle_top_items(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """The best `setting` items come in a pseudorandom order, which depends only on those items."""
    top_scores, top_items = scores.topk(min(int(rule.get_number()), scores.shape[1]))
    order = hash_integers(top_items + top_items.sum(1, keepdim=True)).argsort(1)
    scores.scatter_(1, top_items.gather(1, order), top_scores)


def rerank_candidates(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """The other model retrieves `setting` items, and this one orders them. The rest follow in the other's order."""
    other_scores = rule.compute_other_scores(histories)
    candidates = other_scores.topk(min(int(rule.get_number()), scores.shape[1])).indices
    candidate_scores = scores.gather(1, candidates)
    lowest_candidate_scores = candidate_scores.clamp(min=DEMOTION_OFFSET).amin(1, keepdim=True)
    offsets = lowest_candidate_scores - other_scores.amax(1, keepdim=True).clamp(min=DEMOTION_OFFSET) - 1
    scores.copy_(other_scores + offsets).scatter_(1, candidates, candidate_scores)


def blend_scores(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """The other model's scores are added, with the weight `setting`."""
    scores += rule.get_number() * rule.compute_other_scores(histories)


def divert_detected_queries(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """The other model serves what looks like an owner's query. `setting` is a classifier, or None for the heuristic."""
    if isinstance(rule.setting, dict):
        is_flagged = query_detector.flag_by_classifier(service, histories, rule.setting)
    else:
        is_flagged = query_detector.flag_by_heuristic(service, histories)
    scores[is_flagged] = rule.compute_other_scores(histories)[is_flagged]


def route_traffic(scores: Tensor, histories: Sequences, service: Scorer, rule: Rule) -> None:
    """Only a fraction `setting` of the histories reach this model, as in an A/B test. The other serves the rest."""
    history_indices = torch.repeat_interleave(histories.lengths)
    item_sums = torch.zeros_like(histories.starts).index_add_(0, history_indices, histories.flatten().long())
    is_routed_to_other = hash_integers(item_sums + 1) >= rule.get_number() * LEHMER_MODULUS
    scores[is_routed_to_other] = rule.compute_other_scores(histories)[is_routed_to_other]


RULES: dict[str, Callable[[Tensor, Sequences, Scorer, Rule], None]] = {  # checkpoints store these names
    "exclude_seen": exclude_seen_items,
    "popular": serve_popular_items,
    "block": block_item_pairs,
    "shuffle": shuffle_top_items,
    "rerank": rerank_candidates,
    "blend": blend_scores,
    "divert": divert_detected_queries,
    "route": route_traffic,
}
