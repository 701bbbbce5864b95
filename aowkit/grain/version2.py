"""Grain keys of format 2, which split the items into four shares. A file holds all four, or one."""

import hmac
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from aowkit.grain.keys import BASIS_DTYPE, GrainKey, ReferenceData, decode_array, draw_signs, hash_array
from aowkit.items import CatalogSummary, History, parse_strings
from aowkit.keystore import KeyRecord, hash_json

SHARE_COUNT = 4
STORED_DTYPES = {"table": "<f2", "bias": "<f4", "scales": "<f4", "histories": "<i4", "states": "<f2"}  # hashed in order

Share = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Version2Key(GrainKey):
    """The file's shares as one key, with the hash and the signs that the file has always had."""

    stored_record: KeyRecord
    stored_commitment: str
    signs: np.ndarray
    share_offsets: list[int] = field(default_factory=list)  # the index of each share's first query
    starting_point_count = SHARE_COUNT

    @property
    def commitment(self) -> str:
        return self.stored_commitment

    def compute_signs(self) -> np.ndarray:
        return self.signs

    def align_to_queries(self, sent_queries: Container[History]) -> Self:
        reference = self.reference
        offset = next((offset for offset in self.share_offsets if reference.queries[offset] in sent_queries), 0)
        remainder = replace(reference, spans=reference.spans[offset:], states=reference.states[offset:])
        return replace(self, reference=remainder, share_offsets=[]) if offset else self

    def to_record(self) -> KeyRecord:
        return self.stored_record


def join_shares(shares: list[Share]) -> ReferenceData:
    """A share's histories are rows of indices into its own items, padded on the left with -1."""
    items: list[str] = []
    events = []
    for share in shares:
        events.append(share["histories"][share["histories"] >= 0] + len(items))
        items += share["items"]
    lengths = np.concatenate([(share["histories"] >= 0).sum(1) for share in shares])

    def concatenate_arrays(name: str) -> np.ndarray:
        return np.concatenate([share[name] for share in shares])

    return ReferenceData(
        items=parse_strings(items),
        catalog=CatalogSummary.from_record(shares[0]["catalogue"]),
        item_embedding=concatenate_arrays("table"),
        item_bias=concatenate_arrays("bias"),
        item_scales=concatenate_arrays("scales"),
        events=np.concatenate(events),
        spans=np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()]).astype("<i4"),
        states=concatenate_arrays("states"),
    ).validate_and_intern()


def hash_share(share: Share) -> str:
    return hash_json([share["items"], share["catalogue"], *(hash_array(share[name]) for name in STORED_DTYPES)]).hex()


def parse_record(record: KeyRecord) -> Version2Key:
    secret = bytes.fromhex(record["secret"])
    has_all_shares = record["scheme"] == "grain"
    shares = [
        share | {name: decode_array(share[name], dtype) for name, dtype in STORED_DTYPES.items()}
        for share in (record["surveys"] if has_all_shares else [record["survey"]])
    ]
    if has_all_shares:
        basis = decode_array(record["shape"], BASIS_DTYPE)
        design = [*map(hash_share, shares), hash_json(hash_array(basis)).hex()]
        secrets = [hmac.digest(secret, hash_json(["aow-share", index]), "sha256") for index in range(SHARE_COUNT)]
        secret_hashes = [hash_json(share_secret.hex()).hex() for share_secret in secrets]
    else:
        basis = np.zeros((0, 0), BASIS_DTYPE)  # a single share has none
        design = record["design"]
        secrets = [secret]
        secret_hashes = record["secret_hashes"]
        index = record["number"] - 1
        if design[index] != hash_share(shares[0]) or secret_hashes[index] != hash_json(secret.hex()).hex():
            raise ValueError
    signs = [
        draw_signs(share_secret, design, share["table"].shape)
        for share_secret, share in zip(secrets, shares, strict=True)
    ]
    query_counts = [len(share["states"]) for share in shares]
    return Version2Key(
        secret,
        join_shares(shares),
        basis,
        stored_record=record,
        stored_commitment=hash_json(["aow-grain", design, secret_hashes]).hex(),
        signs=np.vstack(signs),
        share_offsets=[sum(query_counts[:index]) for index, count in enumerate(query_counts) if count],
    )
