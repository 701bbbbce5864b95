"""Schemes beyond the paper's whose keys are also sequences. docs/extending.md shows how to add one.

A scheme is given the oracle, the items' counts and the secret's draws, and returns its sequences.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, TypeVar

from aowkit import plugins
from aowkit.console import InputError
from aowkit.custom_schemes import CustomScheme, Oracle
from aowkit.items import sort_by_popularity, to_item_id
from aowkit.keys import Key, bind_secret
from aowkit.options import Options, resolve_options
from aowkit.probes import Draws

Rank = Callable[[list[str]], Iterable[str]]  # the oracle: all items for a history, best first
Scheme = Callable[[Rank, Mapping[str, int], Draws], Sequence[Sequence[str]]]
SchemeType = TypeVar("SchemeType", bound=Scheme | type[CustomScheme])

MIN_RANKED_FRACTION = 0.9  # of the catalog; a shorter list is a top-k list, whose bottom is not the oracle's bottom

# The spread scheme draws histories from two pools. A distiller's queries reach popular items, and fine-tuning leaves
# cold ones unchanged. Each pool starts some probes with one-item histories, and some with longer ones.
SHORT_PROBE_COUNT = 20
LONG_PROBE_COUNT = 12
LONG_HISTORY_LENGTH = 3
MAX_POOL_SIZE = 1000
MIN_COLD_POOL_SIZE = 128
COLD_POOL_DIVISOR = 10  # the coldest tenth of the catalog
FULL_POOL_SIZE = 64  # a smaller pool gets fewer probes
SERVED_LIST_LENGTH = 100  # the candidates follow the items that a service would list
CANDIDATE_COUNT = 1000
MIN_ITEM_COUNT = 40


def generate_spread_sequences(rank: Rank, counts: Mapping[str, int], draws: Draws) -> list[list[str]]:
    item_count = len(counts)
    if item_count < MIN_ITEM_COUNT:
        raise InputError(f"the spread scheme needs at least {MIN_ITEM_COUNT} items, not {item_count}")
    items = sort_by_popularity(counts)
    popular_pool = items[: min(MAX_POOL_SIZE, item_count // 2)]
    cold_pool = items[-min(len(popular_pool), max(item_count // COLD_POOL_DIVISOR, MIN_COLD_POOL_SIZE)) :]
    scale = min(1, len(popular_pool) / FULL_POOL_SIZE)
    lengths = [1] * int(SHORT_PROBE_COUNT * scale) + [LONG_HISTORY_LENGTH] * int(LONG_PROBE_COUNT * scale)
    histories = []
    for pool in popular_pool, cold_pool:
        unused_items = iter(draws.shuffle_items(pool))
        histories += [list(islice(unused_items, length)) for length in lengths]

    first_rank = min(SERVED_LIST_LENGTH, item_count // 4)
    last_rank = min(first_rank + CANDIDATE_COUNT, item_count - LONG_HISTORY_LENGTH)

    def get_candidates(history: list[str]) -> list[str]:
        return list(islice((item for item in rank(history) if item not in history), first_rank, last_rank))

    return draws.extend(histories, list(map(get_candidates, histories)))


SCHEMES: dict[str, Scheme | type[CustomScheme]] = {"spread": generate_spread_sequences}


def register_scheme(name: str) -> Callable[[SchemeType], SchemeType]:
    """A decorator for a plugin's function or CustomScheme."""

    def register_entry(scheme: SchemeType) -> SchemeType:
        if name in ("paper", "grain"):
            raise InputError(f"the name {name!r} is already registered; choose another")
        plugins.add_to_registry(SCHEMES, name, scheme)
        return scheme

    return register_entry


def create_custom_scheme(name: str, options: Options) -> CustomScheme:
    scheme_class = SCHEMES.get(name)
    if not isinstance(scheme_class, type):
        raise InputError(f"the key needs the scheme {name!r:.100}; pass --plugin with the file that registers it")
    return scheme_class(**resolve_options(asdict(scheme_class()), options, name))


def require_full_rankings(
    rank: Callable[[list[str]], Iterable[Any] | None], item_count: int, top_m: int | None
) -> Rank:
    """Wrap the owner's function to give text ids. It must rank all the items, unless only the `top_m` are needed."""

    def iter_ranking(history: list[str]) -> Iterator[str]:
        ranking = rank(list(history))
        ranked_count = 0
        for item in () if ranking is None else ranking:
            ranked_count += 1
            yield to_item_id(item)
        if ranked_count < (top_m or MIN_RANKED_FRACTION * item_count - len(history)):
            raise InputError(f"the ranking function listed {ranked_count} items; it must rank all {item_count}")

    return iter_ranking


def generate_custom_key(name: str, options: Options, oracle: Oracle, counts: Mapping[str, int], secret: bytes) -> Key:
    if oracle is None:
        raise InputError(f"scheme={name!r} reads the oracle itself, so pass it as oracle=")
    scheme = create_custom_scheme(name, options)
    chosen_steps = scheme.get_probe_steps()
    probe_steps = None if chosen_steps is None else tuple(sorted(chosen_steps))
    draws = Draws(bind_secret(secret, asdict(scheme), probe_steps))
    key = Key.from_draws(name, draws, scheme.generate_sequences(oracle, draws), counts)
    key = replace(key, secret=secret, options=asdict(scheme), probe_steps=probe_steps)
    key.check_integrity()
    return key


def generate_key(
    scheme: str | Scheme, options: Options, rank: Rank, oracle: Oracle, counts: Mapping[str, int], secret: bytes
) -> Key:
    if isinstance(scheme, str) and scheme not in SCHEMES:
        raise InputError(f"scheme={scheme!r} is not one of paper, {', '.join(SCHEMES)}")
    name = scheme if isinstance(scheme, str) else f"own {scheme.__name__}"
    function = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    if isinstance(function, type):
        return generate_custom_key(name, options, oracle, counts, secret)
    resolve_options({}, options, name)
    draws = Draws(secret)
    return Key.from_draws(name, draws, function(rank, counts, draws), counts)
