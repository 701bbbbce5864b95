"""What a checkpoint records of how its model was made. None of it comes from a key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from aowkit.keystore import hash_json


def hash_item_counts(counts: Mapping[str, int]) -> str:
    """Identify a dataset's training part by the number of events that each item has in it."""
    return hash_json(dict(counts)).hex()


@dataclass
class Provenance:
    """The field names are part of the checkpoint format."""

    training_hash: str | None = None  # of the latest training data; None if any training held no test items out
    has_grain: bool = False  # the model, or one that it continues, was given a grain watermark
    has_watermark_sequences: bool = False  # the same, for the paper's scheme or another made of sequences

    def after_training(self, training_hash: str | None) -> Self:
        """The provenance of a model that continues this one on the data with `training_hash`."""
        return replace(self, training_hash=training_hash if self.training_hash else None)
