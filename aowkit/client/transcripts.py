"""A transcript is a file of lists that also records when and how they were requested. It grows line by line."""

import os
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Self

from aowkit import files
from aowkit.client import lists
from aowkit.console import InputError
from aowkit.items import History

VERSION = 4
FIRST_VERSION_WITH_RETRIES = 3  # from this version, a later line may replace an empty list
STORED_SETTINGS = {  # each is both an attribute and a field of the file format
    "top_k": int,
    "alpha": float,
    "suspect": str,
    "last_only": bool,
    "id_map": bool,
    "max_history": int,
    "request_has_ids": bool,
}


@dataclass
class Transcript:
    top_k: int | None = None
    alpha: float | None = None
    suspect: str | None = None  # a short hash of the request, so that another service's responses are not appended
    last_only: bool = False  # the suspect takes one item, and was sent each history's last
    id_map: bool = False  # ids were translated, by a map that the accuser chose
    max_history: int | None = None  # the suspect was sent at most this many of each history's latest items
    request_has_ids: bool = False  # the accuser wrote item ids into the request
    responses: dict[History, list[str]] = field(default_factory=dict)
    timestamps: dict[History, str] = field(default_factory=dict)
    failed_queries: set[History] = field(default_factory=set)  # unlike a refused query, these may succeed later
    file: IO[bytes] | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Also reads a plain file of lists, which has no settings."""
        records = lists.read_records(path)
        transcript = cls()
        if records and "transcript" in records[0]:
            version = records[0]["transcript"]
            if version not in range(1, VERSION + 1):
                raise InputError(f"{path} has transcript format {version}; this release reads 1 to {VERSION}")
            for name, setting_type in STORED_SETTINGS.items():
                if isinstance(records[0].get(name), setting_type):
                    setattr(transcript, name, records[0][name])
        for record in records:
            # The first list counts: a choice among several would let an accuser pick the most favorable.
            history = tuple(record["history"])
            may_replace = record.get("transcript") in range(FIRST_VERSION_WITH_RETRIES, VERSION + 1)
            if history not in transcript.responses or (may_replace and not transcript.responses[history]):
                items = record.get("items") or []
                transcript.set_response(history, items, has_failed=record.get("failed", not items))
                if record.get("time"):
                    transcript.timestamps[history] = str(record["time"])
        return transcript

    def to_sent_history(self, history: History) -> History:
        """The part of a query that the suspect is sent. Its response stands for the whole query."""
        if self.last_only:
            return history[-1:]
        return history[-self.max_history :] if self.max_history else history

    def format_line(self, history: History) -> str:
        record = {"history": history, "items": self.responses[history], "time": self.timestamps.get(history)}
        settings = {name: getattr(self, name) for name in STORED_SETTINGS}
        return lists.format_line(record | {"failed": history in self.failed_queries, **settings, "transcript": VERSION})

    def create_file(self, path: str) -> None:
        if os.path.lexists(path):
            raise InputError(
                f"{path} already exists, and evidence is never overwritten; name another --transcript, "
                f"or continue with --resume {path}"
            )
        files.check_output_path(path)
        self.file = files.create_exclusive(path, files.PRIVATE_MODE)
        files.try_lock(self.file)

    def reopen_file(self, path: str) -> None:
        """Load the responses in `path`, and append further ones to it."""
        self.file = open(path, "r+b")  # noqa: SIM115
        if not files.try_lock(self.file):
            raise InputError(f"another check is still writing {path}")
        stored = Transcript.load(path)
        has_same_settings = all(
            getattr(stored, name) == getattr(self, name) for name in ("suspect", "top_k", "max_history")
        )
        if stored.responses and not has_same_settings:
            raise InputError(f"{path} is not a transcript of this suspect with these flags; it can only be replayed")
        self.responses = stored.responses
        self.timestamps = stored.timestamps
        self.failed_queries = stored.failed_queries

        last_line = b"".join(deque(self.file, maxlen=1))
        if last_line and not last_line.endswith(b"\n"):
            try:
                lists.parse_line(last_line)
                self.file.write(b"\n")
            except ValueError:  # the check was killed while it wrote this line
                self.file.truncate(self.file.seek(-len(last_line), os.SEEK_END))

    def set_response(self, history: History, items: list[str], has_failed: bool) -> None:
        self.responses[history] = items
        if has_failed:
            self.failed_queries.add(history)
        else:
            self.failed_queries.discard(history)

    def add_response(self, history: History, items: list[str], has_failed: bool = False) -> None:
        """The line is flushed at once, so a check that is killed loses nothing."""
        self.set_response(history, items, has_failed)
        self.timestamps[history] = datetime.now(UTC).isoformat()
        if self.file:
            self.file.write(self.format_line(history).encode())
            self.file.flush()

    def close(self) -> bool:
        """Return whether a file with responses remains. An empty file is removed."""
        if self.file is None:
            return False
        self.file.close()
        if os.path.getsize(self.file.name) == 0:
            os.remove(self.file.name)
        return bool(self.responses)
