"""What `aow.py show` prints. It never includes the secret."""

from collections.abc import Iterator, Sequence

from aowkit.keys import Key
from aowkit.keystore import WatermarkKey


def describe_key(key: WatermarkKey, target_ranks: Sequence[float] | None = None) -> Iterator[str]:
    """`target_ranks` has a model's rank for each probe's target."""
    yield f"scheme: {key.scheme}"
    yield f"hash: {key.commitment}"
    if not isinstance(key, Key):
        yield f"It is a pattern in the embeddings of {len(key.known_items):,} items, and has no targets to show."
        return
    for name, value in (key.options or {}).items():
        yield f"option {name}: {value}"
    for sequence in key.sequences:
        yield f"sequence: {' '.join(sequence)}"
    for index, probe in enumerate(key.probes):
        rank = "" if target_ranks is None else f", rank {target_ranks[index]:,.0f}"
        yield f"probe: {' '.join(probe.history)} -> {probe.target} (of {len(probe.candidates):,} candidates){rank}"
