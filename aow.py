"""Watermarking Recommender Systems (Zhang et al., CIKM 2024): the method, in the paper's order.

    python aow.py generate --oracle oracle.pt --out owner.key
    python aow.py show owner.key --model marked.pt

The oracle is the model trained without a watermark. This file is also the library, `import aow`, which works on
functions and item ids and needs only the standard library.
"""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from aowkit import console, schemes
from aowkit.api import judge, mark, queries, trace, verify
from aowkit.console import InputError
from aowkit.custom_schemes import Oracle
from aowkit.evidence import Evidence
from aowkit.items import to_item_id
from aowkit.key_description import describe_key
from aowkit.keys import Key
from aowkit.keystore import check_key_path, create_secret, describe_saved_key
from aowkit.options import Options, add_option_argument, resolve_options
from aowkit.probes import Probe
from aowkit.schemes import Draws, Scheme

if TYPE_CHECKING:
    from aowkit.nn.serving import Service

__all__ = ["Evidence", "Key", "Probe", "generate", "judge", "mark", "queries", "trace", "verify"]

# The paper's defaults (sections 4.3 and 4.4)
LENGTH = 5
START = "cold"
BOTTOM_M = 100
WDR = 0.1  # the watermark-to-data ratio
MAX_CUTOFF = 100  # the longest list that the paper evaluates

Item = TypeVar("Item")


def select_initial_item(counts: Mapping[str, int], start: str) -> str:
    """The cold item has the fewest interactions and the pop item the most. Any other `start` is an item's id."""
    if start == "cold":
        return min(counts, key=counts.__getitem__)
    if start == "pop":
        return max(counts, key=counts.__getitem__)
    if start not in counts:
        raise InputError(f"start={start!r} is not in the catalog")
    return start


def generate_watermark_sequence(
    rank: Callable[[list[str]], Iterable[str]],
    initial_item: str,
    length: int,
    m: int,
    choose: Callable[[list[str], list[str]], str],
    from_top: bool = False,
) -> list[str]:
    """Section 3.4: repeatedly append one of the M items that the oracle ranks lowest. Table 7 also tries the top M."""
    sequence = [initial_item]
    while len(sequence) < length:
        ranking = [item for item in rank(sequence) if item not in sequence]
        candidates = ranking[:m] if from_top else ranking[-m:]
        sequence.append(choose(sequence, candidates))
    return sequence


def get_truncated_sequences(sequence: Sequence[Item]) -> list[Sequence[Item]]:
    """The n - 1 truncations that validity is measured on. Each ends with the item that the model must predict."""
    return [sequence[:end] for end in range(2, len(sequence) + 1)]


def create_watermark_data(
    sequence: Sequence[Item], user_count: int, wdr: float
) -> tuple[list[Sequence[Item]], list[Sequence[Item]]]:
    """Section 4.3: return WDR x user_count copies of the sequence to train on, and its truncations to validate on."""
    return [sequence] * round(wdr * user_count), get_truncated_sequences(sequence)


def get_max_bottom_m(item_count: int, length: int) -> int:
    """The bottom M must not overlap the top k (section 3.4), or the top half of a tiny catalog."""
    return item_count - (length - 1) - min(MAX_CUTOFF, item_count // 2)


def generate(
    rank: Callable[[list[str]], Iterable[Any] | None],
    counts: Mapping[Any, int],
    scheme: str | Scheme = "paper",
    *,
    length: int = LENGTH,
    start: str | int = START,
    bottom_m: int = BOTTOM_M,
    top_m: int | None = None,
    picks: Sequence[str | int | None] = (),
    seed: int | None = None,
    options: Options | None = None,
    oracle: Oracle = None,
) -> Key:
    """Generate a key from the oracle.

    Args:
        rank: The oracle. `rank(history)` lists all items, best first.
        counts: Each item's number of interactions.
        length, start, bottom_m, top_m: The paper's n, its initial item, and the range that targets are drawn from.
        picks: The owner's own targets for the first steps, with None where the secret should draw.
        seed: Replaces the random secret, so use one only for experiments.
        options, oracle: For a plugin's scheme: its options, and the oracle as a Service.
    """
    counts = {to_item_id(item): int(count) for item, count in counts.items()}
    rank_items = schemes.require_full_rankings(rank, len(counts), top_m)
    if scheme != "paper":
        if (length, start, bottom_m, top_m, len(picks)) != (LENGTH, START, BOTTOM_M, None, 0):
            raise InputError(f"length, start, M and picks belong to the paper's scheme; {scheme} sets its own")
        return schemes.generate_key(scheme, options or {}, rank_items, oracle, counts, create_secret(seed))

    resolve_options({}, options or {}, "the paper's scheme")
    m = bottom_m if top_m is None else top_m
    max_m = get_max_bottom_m(len(counts), length) if top_m is None else len(counts) - (length - 1)
    if length < 2:
        raise InputError(f"length={length} must be at least 2")
    if not 1 <= m <= max_m:
        raise InputError(f"M={m} is out of range: at length={length}, {len(counts)} items support M up to {max_m}")
    if len(picks) >= length:
        raise InputError(f"a watermark of length={length} has {length - 1} steps to pick, not {len(picks)}")
    padded_picks = [*picks, *[None] * (length - 1 - len(picks))]
    draws = Draws(create_secret(seed), [None if pick is None else [to_item_id(pick)] for pick in padded_picks])
    initial_item = select_initial_item(counts, to_item_id(start))
    sequence = generate_watermark_sequence(
        rank_items, initial_item, length, m, draws.choose, from_top=top_m is not None
    )
    return Key.from_draws("paper", draws, [sequence], counts)


def parse_arguments() -> argparse.Namespace:
    parser = console.create_parser(__doc__)
    add_command = parser.add_subparsers(required=True, dest="command").add_parser
    show_parser = add_command("show", help="print a key's watermark, without its secret")
    show_parser.add_argument("key")
    show_parser.add_argument("--model", help="a checkpoint, to print each target's rank in")
    console.add_device_argument(show_parser)

    generate_parser = add_command("generate", help="create a key")
    add_option_argument(generate_parser, "--scheme-option", "an option of a plugin's scheme")
    add = generate_parser.add_argument
    add("--oracle", required=True, help="the unmarked model")
    add("--out", required=True, help="the key file to create")
    add("--scheme", choices=["paper", *schemes.SCHEMES], default="paper", help="default: paper")
    add("--length", type=int, default=LENGTH, help="n, the watermark's length (default: %(default)s)")
    add("--start", default=START, help="cold, pop or an item id (default: %(default)s)")
    add_range = generate_parser.add_mutually_exclusive_group().add_argument
    parse_m = console.parse_positive_int
    add_range("--bottom-m", type=parse_m, default=BOTTOM_M, help="draw from the M worst (default: %(default)s)")
    add_range("--top-m", type=parse_m, help="draw from the M best instead, as in Table 7")
    add("--shrink-m", action="store_true", help="lower an M that the catalog cannot support, instead of refusing")
    add("--pick", nargs="+", default=[], metavar="ITEM", help="your own targets, in order; - leaves one to the secret")
    add("--seed", type=console.parse_seed, help="derive the secret from this: for experiments, never for real use")
    add("--force", action="store_true", help="overwrite an existing key, which is then lost")
    console.add_device_argument(generate_parser)
    return parser.parse_args()


def load_model(path: str, device_name: str) -> "Service":
    import checkpoints  # the library needs no torch
    from aowkit.nn.device import initialize_device

    return checkpoints.load(path, initialize_device(device_name))


def run_show(args: argparse.Namespace) -> None:
    if not args.model:
        print(*describe_key(Key.load(args.key)), sep="\n")
        return
    key = Key.load_probe_key(args.key)
    model = load_model(args.model, args.device)
    key.check_catalog(model.popularity, "the model")
    target_ranks = model.rank_last_ids([probe.sequence for probe in key.probes])
    print(*describe_key(key, target_ranks.tolist()), sep="\n")


def run_generate(args: argparse.Namespace) -> None:
    check_key_path(args.out, args.force, args.oracle)
    oracle = load_model(args.oracle, args.device)
    if args.shrink_m and args.scheme == "paper":
        args.bottom_m = min(args.bottom_m, get_max_bottom_m(len(oracle.items), args.length))
    key = generate(
        oracle.rank,
        oracle.popularity,
        args.scheme,
        length=args.length,
        start=args.start,
        bottom_m=args.bottom_m,
        top_m=args.top_m,
        picks=[None if pick == "-" else pick for pick in args.pick],
        seed=args.seed,
        options=dict(args.scheme_option or ()),
        oracle=oracle,
    )
    key.save(args.out, args.force)
    console.log_message(describe_saved_key(args.out, is_seeded=args.seed is not None))
    print(key.commitment)


def main() -> None:
    args = parse_arguments()
    if args.command == "show":
        run_show(args)
    else:
        run_generate(args)


if __name__ == "__main__":
    console.run_main(main)
