"""The result of a check: two p-values and a verdict. docs/evidence.md explains them."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from aowkit.items import History

ALPHA = 1e-5
DISPUTE_ALPHA = 1e-20  # what a third party should require, because an owner could have tried many secrets
TOP_K = 100

Responses = Mapping[History, list[str]]  # a history that was never sent is absent, and one that was refused has []
QueryFunction = Callable[[Sequence[History]], Responses]


@dataclass(frozen=True)
class Evidence:
    """The field names are those of `verify.py --json`."""

    verdict: str  # "watermarked", "not-detected" or "inconclusive"
    p_value: float  # for whoever made the key and collected the responses
    dispute_p_value: float  # for a third party, who cannot trust how those were made
    log10_p_value: float  # exact where p_value stops at the smallest float
    log10_dispute_p_value: float
    hits: int | None  # targets listed; a grain key has none
    probes: int  # or a grain key's queries
    answered: int
    message: str = field(repr=False)

    def as_dict(self) -> dict[str, object]:
        return asdict(self)


class QueryCounts(NamedTuple):
    hits: int | None
    probes: int
    answered: int


def format_p_value(log10_p: float) -> str:
    return f"{10**log10_p:.2g}" if log10_p > sys.float_info.min_10_exp else f"1e{int(log10_p)}"


def create_evidence(
    log10_p: float,
    log10_dispute_p: float,
    counts: QueryCounts,
    alpha: float,
    observation: str,
    find_inconclusive_reason: Callable[[], str | None],
) -> Evidence:
    """`observation` says what the responses showed, and the last argument why they could not show the watermark."""
    if log10_p <= math.log10(alpha):
        verdict = "watermarked"
        probability = format_p_value(log10_p)
        message = f"{observation}; a model independent of this key does that with probability at most {probability}."
    elif reason := find_inconclusive_reason():
        verdict = "inconclusive"
        message = reason
    else:
        verdict = "not-detected"
        message = f"{observation}, too little to rule out chance at alpha {alpha:g}; this does not prove it is no copy."
    p_value = max(10**log10_p, sys.float_info.min)
    dispute_p_value = max(10**log10_dispute_p, sys.float_info.min)
    return Evidence(verdict, p_value, dispute_p_value, log10_p, log10_dispute_p, *counts, message)


def void_dispute_p_value(evidence: Evidence, cause: str) -> Evidence:
    """An accuser who knows the secret can choose an id map or a list of items that accuses any service."""
    caution = f"{cause}, so this convinces only whoever chose that; an arbiter must run a separate check."
    return replace(evidence, dispute_p_value=1.0, log10_dispute_p_value=0.0, message=f"{evidence.message} {caution}")
