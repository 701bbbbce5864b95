"""A dataset in memory and on disk: every user's items, in time order."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from aowkit import files
from aowkit.console import InputError
from aowkit.items import get_id_sort_key

FORMAT = "aow-data"
VERSION = 1


class DatasetSummary(TypedDict):
    """Checkpoints store these names."""

    name: str
    users: int
    items: int
    interactions: int


@dataclass(frozen=True)
class Dataset:
    name: str
    users: list[str]
    items: list[str]
    events: np.ndarray  # (event_count,) indices into items, user after user
    lengths: np.ndarray  # (user_count,)

    @staticmethod
    def from_events(name: str, users: list[str], items: list[str], events: np.ndarray, lengths: np.ndarray) -> Dataset:
        """Drop unused items and index the rest by id, so that the indices reveal nothing about held-out events."""
        used_indices = np.flatnonzero(np.bincount(events, minlength=len(items))).tolist()
        used_indices.sort(key=lambda index: get_id_sort_key(items[index]))
        index_map = np.zeros(len(items), np.int32)
        index_map[used_indices] = np.arange(len(used_indices))
        used_items = [items[index] for index in used_indices]
        return Dataset(name, users, used_items, index_map[events], lengths.astype(np.int64))

    @property
    def summary(self) -> DatasetSummary:
        return {"name": self.name, "users": len(self.users), "items": len(self.items), "interactions": len(self.events)}

    def iter_histories(self) -> Iterator[tuple[str, list[str]]]:
        for user, end, length in zip(self.users, self.lengths.cumsum(), self.lengths, strict=True):
            yield user, [self.items[index] for index in self.events[end - length : end].tolist()]

    def is_consistent(self) -> bool:
        """Later steps allocate memory by the lengths, so those must match the events."""
        events, lengths = self.events, self.lengths
        if events.dtype.kind != "i" or lengths.dtype.kind != "i" or lengths.shape != (len(self.users),):
            return False
        has_valid_items = 0 <= events.min() <= events.max() < len(self.items)
        has_valid_lengths = 0 <= lengths.min() <= lengths.max() <= events.size
        return bool(has_valid_items and has_valid_lengths and events.shape == (lengths.sum(),))

    def save(self, path: str | Path) -> None:
        header = {"format": FORMAT, "version": VERSION, "name": self.name, "users": self.users, "items": self.items}
        header_bytes = np.frombuffer(json.dumps(header).encode(), np.uint8)
        with files.open_atomic(path) as file:
            np.savez(file, header=header_bytes, events=self.events, lengths=self.lengths)

    @staticmethod
    def load(path: str | Path) -> Dataset:
        invalid_file_error = InputError(f"{path} is not a prepared dataset, or is damaged; `data.py prepare` makes one")
        with open(path, "rb") as file:
            try:
                files.get_uncompressed_size(file)
                with np.lib.npyio.NpzFile(file) as arrays:
                    header = json.loads(arrays["header"].tobytes())
                    dataset = Dataset(
                        header["name"], header["users"], header["items"], arrays["events"], arrays["lengths"]
                    )
                is_valid = header["format"] == FORMAT and dataset.is_consistent()
                version = header["version"]
            except Exception:  # each compression method has its own error class
                raise invalid_file_error from None
        if version != VERSION:
            raise InputError(f"{path} has dataset format {version}; this release reads {VERSION}")
        if not is_valid:
            raise invalid_file_error
        return dataset
