"""A grain key. docs/schemes.md describes the watermark."""

from __future__ import annotations

import base64
import functools
import hashlib
import hmac
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from aowkit.items import CatalogSummary, History, parse_strings
from aowkit.keystore import FORMAT, GRAIN_VERSION, KeyRecord, WatermarkKey, hash_json

ROUND_SIZES = (250, 1000, 4000, 20_000)  # the responses are tested after so many queries
MAX_STORED_QUERIES = 4 * ROUND_SIZES[-1]  # format 2 has four shares
MAX_QUERY_LENGTH = 200
MAX_WIDTH = 4096
# For each array of ReferenceData, its stored name and dtype. This order is hashed into the signs.
STORED_ARRAYS = {
    "item_embedding": ("table", "<f2"),
    "item_bias": ("bias", "<f4"),
    "item_scales": ("scales", "<f4"),
    "events": ("events", "<i4"),
    "spans": ("spans", "<i4"),
    "states": ("states", "<f2"),
}
BASIS_DTYPE = "<f4"


def encode_array(array: np.ndarray) -> dict[str, object]:
    return {"size": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def decode_array(record: dict[str, Any], dtype: str) -> np.ndarray:
    array = np.frombuffer(base64.b64decode(record["base64"]), dtype).reshape(record["size"])
    if not np.isfinite(array).all():
        raise ValueError
    return array


def hash_array(array: np.ndarray) -> list[object]:
    return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def draw_signs(secret: bytes, design: object, shape: tuple[int, ...]) -> np.ndarray:
    """+1 or -1 for each item and direction. Any change to `design` redraws them all."""
    seed = hmac.digest(secret, hash_json(["aow-signs", design]), "sha256")
    sign_count = math.prod(shape)
    stream = hashlib.shake_256(seed).digest(math.ceil(sign_count / 8))
    bits = np.unpackbits(np.frombuffer(stream, np.uint8), count=sign_count)
    return 2 * bits.view(np.int8).reshape(shape) - 1


@dataclass(frozen=True, eq=False, repr=False)
class ReferenceData:
    """The queries, and the unmarked model's scores for them: states[query] . item_embedding[item] + item_bias[item]."""

    items: tuple[str, ...]
    catalog: CatalogSummary
    item_embedding: np.ndarray  # (item_count, width)
    item_bias: np.ndarray  # (item_count,)
    item_scales: np.ndarray  # (item_count,) the size of each item's grain
    events: np.ndarray  # (event_count,) indices into items
    spans: np.ndarray  # (query_count, 2) where each query starts and ends among the events
    states: np.ndarray  # (query_count, width) in a basis where served states have unit variance, weakest first

    @functools.cached_property
    def queries(self) -> list[History]:
        ids = [self.items[index] for index in self.events.tolist()]
        return [tuple(ids[start:end]) for start, end in self.spans.tolist()]

    @functools.cached_property
    def content_hash(self) -> str:
        array_hashes = [hash_array(getattr(self, name)) for name in STORED_ARRAYS]
        return hash_json([self.items, self.catalog.to_record(), *array_hashes]).hex()

    def get_round_sizes(self, max_queries: float = math.inf) -> list[int]:
        """How many queries have been sent after each round."""
        sizes = {min(size, len(self.spans)) for size in ROUND_SIZES}
        return sorted(size for size in sizes if size <= max_queries)

    def to_record(self) -> KeyRecord:
        arrays = {stored_name: encode_array(getattr(self, name)) for name, (stored_name, _) in STORED_ARRAYS.items()}
        return {"items": self.items, "catalogue": self.catalog.to_record(), **arrays}

    def validate_and_intern(self) -> ReferenceData:
        """Raise ValueError unless the arrays are consistent. Licensees' keys then share one copy in memory."""
        item_count = len(self.items)
        query_count, width = self.states.shape
        shapes = self.item_embedding.shape, self.item_bias.shape, self.item_scales.shape, self.spans.shape
        if shapes != ((item_count, width), (item_count,), (item_count,), (query_count, 2)) or self.events.ndim != 1:
            raise ValueError
        if not 0 < width <= MAX_WIDTH or not 0 < query_count <= MAX_STORED_QUERIES:
            raise ValueError
        if len(self.events) > MAX_STORED_QUERIES * MAX_QUERY_LENGTH:
            raise ValueError
        starts, ends = self.spans.T.astype(np.int64)
        is_valid = (starts >= 0) & (starts < ends) & (ends <= starts + MAX_QUERY_LENGTH) & (ends <= len(self.events))
        if not is_valid.all() or not 0 <= self.events.min() <= self.events.max() < item_count:
            raise ValueError
        return interned_references.setdefault(self.content_hash, self)


interned_references: weakref.WeakValueDictionary[str, ReferenceData] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class GrainKey(WatermarkKey):
    secret: bytes
    reference: ReferenceData
    basis: np.ndarray  # (width, width)
    top10_change: float = math.nan  # the fraction of a served top 10 that the grain replaces
    scheme = "grain"
    starting_point_count = 1  # where a check may begin among the queries; each counts as a test

    @property
    def known_items(self) -> set[str]:
        return set(self.reference.items)

    @property
    def commitment(self) -> str:
        return hash_json(["aow-grain", self.reference.content_hash, hash_array(self.basis), self.secret.hex()]).hex()

    def compute_signs(self) -> np.ndarray:
        design = [self.reference.content_hash, hash_array(self.basis)]
        return draw_signs(self.secret, design, self.reference.item_embedding.shape)

    def compute_grain(self) -> np.ndarray:
        """What is added to each item's embedding: (item_count, width)."""
        return self.reference.item_scales[:, None] * (self.compute_signs() @ self.basis)

    def check_integrity(self) -> None:
        """Nothing can be inconsistent: the signs are never stored, but derived from everything else."""

    def to_record(self) -> KeyRecord:
        return {
            "format": FORMAT,
            "version": GRAIN_VERSION,
            "scheme": self.scheme,
            "commitment": self.commitment,
            "secret": self.secret.hex(),
            "top10_change": str(self.top10_change),
            "basis": encode_array(self.basis),
            "survey": self.reference.to_record(),
        }

    @staticmethod
    def from_record(record: KeyRecord) -> GrainKey:
        stored = record["survey"]
        arrays = {
            name: decode_array(stored[stored_name], dtype) for name, (stored_name, dtype) in STORED_ARRAYS.items()
        }
        catalog = CatalogSummary.from_record(stored["catalogue"])
        reference = ReferenceData(parse_strings(stored["items"]), catalog, **arrays).validate_and_intern()
        basis = decode_array(record["basis"], BASIS_DTYPE)
        return GrainKey(bytes.fromhex(record["secret"]), reference, basis, float(record["top10_change"]))
