"""The base class of a scheme that needs more than a function: options, the oracle itself, or a part in training."""

import dataclasses
import random
from collections.abc import Collection, Sequence
from typing import Any

from aowkit.probes import Draws

Oracle = Any  # an aowkit.nn.serving.Service; this module must not import torch
Tensor = Any


@dataclasses.dataclass
class CustomScheme:
    """Subclass it as a dataclass. Its fields are the scheme's options, and are stored in the key."""

    def generate_sequences(self, oracle: Oracle, draws: Draws) -> Sequence[Sequence[str]]:
        """The watermark sequences, as item ids. Only items that `draws` chose count as evidence."""
        raise NotImplementedError

    def get_probe_steps(self) -> Collection[int] | None:
        """The steps, from 1, whose prefixes are the probes; None for all. It may depend only on the options."""
        return None

    def insert_copies(
        self, histories: list[list[int]], copies: list[list[int]], generator: random.Random
    ) -> list[list[int]]:
        """The training sequences, from the users' `histories` and WDR x users `copies`, all as item indices."""
        return histories + copies

    def compute_loss(self, model: Any, logits: Tensor, targets: Tensor) -> Tensor | None:
        """A term to add to each step's loss. `logits` is (probe_count, item_count), and `targets` (probe_count,)."""
        return None
