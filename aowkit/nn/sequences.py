"""Item sequences of varying length as tensors, and the paper's leave-one-out split."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aowkit.logs.dataset import Dataset


@dataclass(frozen=True)
class Sequences:
    """Sequence i is events[starts[i]:ends[i]]. Prefixes and windows share `events` without copying it."""

    events: Tensor  # (event_count,) item indices
    starts: Tensor  # (sequence_count,)
    ends: Tensor  # (sequence_count,)

    @staticmethod
    def from_lengths(events: Tensor, lengths: Tensor) -> Sequences:
        ends = lengths.cumsum(0)
        return Sequences(events, ends - lengths, ends)

    @staticmethod
    def from_lists(lists: Sequences | Iterable[Sequence[int]]) -> Sequences:
        if isinstance(lists, Sequences):
            return lists
        lists = list(lists)
        events = torch.from_numpy(np.fromiter(chain.from_iterable(lists), np.int64))
        return Sequences.from_lengths(events, torch.tensor([len(items) for items in lists], dtype=torch.long))

    @staticmethod
    def from_dataset(dataset: Dataset) -> Sequences:
        return Sequences.from_lengths(torch.from_numpy(dataset.events), torch.from_numpy(dataset.lengths))

    @staticmethod
    def from_matrix(matrix: Tensor) -> Sequences:
        row_count, length = matrix.shape
        return Sequences.from_lengths(matrix.flatten(), torch.full((row_count,), length, device=matrix.device))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: Tensor | slice) -> Sequences:
        return Sequences(self.events, self.starts[selection], self.ends[selection])

    def __add__(self, lists: Iterable[Sequence[int]]) -> Sequences:
        appended = Sequences.from_lists(lists)
        events = torch.cat([self.flatten(), appended.events.to(self.events)])
        return Sequences.from_lengths(events, torch.cat([self.lengths, appended.lengths]))

    @property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    def to(self, device: torch.device) -> Sequences:
        return Sequences(self.events.to(device), self.starts.to(device), self.ends.to(device))

    def take_first(self, lengths: Tensor) -> Sequences:
        return replace(self, ends=self.starts + lengths)

    def take_last(self, max_length: int | Tensor) -> Sequences:
        return replace(self, starts=torch.maximum(self.starts, self.ends - max_length))

    def get_last_items(self) -> Tensor:
        return self.events[self.ends - 1].long()

    def drop_last_items(self) -> Sequences:
        return self.take_first(self.lengths - 1)

    def get_prefixes(self) -> Sequences:
        """Every non-empty prefix, sequence after sequence and shortest first."""
        return Sequences(self.events, self.starts.repeat_interleave(self.lengths), self._get_flat_indices() + 1)

    def to_padded(self, length: int) -> tuple[Tensor, Tensor]:
        """Return tokens and their valid_mask, each (sequence_count, length). Padding holds arbitrary items."""
        flat_indices = self.starts[:, None] + torch.arange(length, device=self.starts.device)
        tokens = self.events[flat_indices.clamp(max=len(self.events) - 1)].long()
        return tokens, flat_indices < self.ends[:, None]

    def flatten(self) -> Tensor:
        """All sequences, concatenated."""
        return self.events[self._get_flat_indices()]

    def tolist(self) -> list[list[int]]:
        return [items.tolist() for items in self.flatten().split(self.lengths.tolist())]

    def count_items(self, item_count: int) -> Tensor:
        return torch.bincount(self.flatten(), minlength=item_count)

    def remap_items(self, index_map: Tensor) -> Sequences:
        """Replace item i with index_map[i], and drop it where that is -1."""
        return replace(self, events=index_map.int()[self.events]).drop_unknown_items()

    def drop_unknown_items(self) -> Sequences:
        """Drop the items that are -1."""
        is_known = self.events >= 0
        new_offsets = F.pad(is_known.cumsum(0), (1, 0))
        return Sequences(self.events[is_known], new_offsets[self.starts], new_offsets[self.ends])

    def _get_flat_indices(self) -> Tensor:
        offsets = (self.ends - self.lengths.cumsum(0)).repeat_interleave(self.lengths)
        return offsets.add_(torch.arange(len(offsets), device=offsets.device))


class Split(NamedTuple):
    training: Sequences
    validation: Sequences  # validation and test sequences end with the item to predict
    test: Sequences


def split_leave_one_out(users: Sequences) -> Split:
    """Section 4.1: a user's last item is the test item, and the one before is the validation item.

    A user with two items has no validation item, and a user with one is not used.
    """
    test = users[users.lengths > 1]
    validation = users[users.lengths > 2].drop_last_items()
    training = test.take_first((test.lengths - 2).clamp(min=1))
    return Split(training, validation, test)
