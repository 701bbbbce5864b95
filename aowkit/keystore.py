"""What keys of every kind share: a secret, a hash, and a private JSON file that is never overwritten by accident."""

import hashlib
import json
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Container
from pathlib import Path
from typing import Any, Self

from aowkit import files
from aowkit.console import InputError
from aowkit.items import History

FORMAT = "aow-key"
PROBE_VERSION = 1
GRAIN_VERSION = 3  # version 2 is grain in four shares
CUSTOM_SCHEME_VERSION = 4  # probes, with a scheme's options and its choice of probes
SECRET_BYTES = 32
MAX_KEY_BYTES = 512 * 2**20
MAX_JSON_VALUES = 2**22  # each takes up to 200 bytes of memory, however short its text is

KeyRecord = dict[str, Any]


def hash_json(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, separators=(",", ":"), sort_keys=True).encode()).digest()


def create_secret(seed: int | None) -> bytes:
    """From the operating system. A `seed` replaces that, so use one only for experiments."""
    return secrets.token_bytes(SECRET_BYTES) if seed is None else hash_json(["aow-experiment", seed])


class WatermarkKey(ABC):
    """A secret, and all that is needed to check a suspect for the watermark that the secret drew."""

    scheme: str

    def __repr__(self) -> str:
        return f"<{self.scheme} key {self.commitment}>"  # logs and tracebacks must not show the secret

    @property
    @abstractmethod
    def commitment(self) -> str:
        """A hash to publish: it dates the key and reveals nothing of it."""

    @property
    @abstractmethod
    def known_items(self) -> set[str]:
        """Every id that the key holds."""

    @property
    def watermark_items(self) -> set[str]:
        """The ids that a model needs in order to carry the watermark."""
        return self.known_items

    @abstractmethod
    def to_record(self) -> KeyRecord: ...

    @abstractmethod
    def check_integrity(self) -> None:
        """Raise InputError if the key holds anything that its secret did not draw."""

    def align_to_queries(self, sent_queries: Container[History]) -> Self:
        """The key whose queries begin where those of a file of responses do."""
        return self

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        write_key_record(self.to_record(), path, overwrite)


def check_key_path(path: str | Path, overwrite: bool, *input_paths: str | None) -> None:
    """Refuse a path for a new key before the work of generating it."""
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists; name another file, or pass --force to lose it")
    files.check_output_path(path, *input_paths, may_replace_key=True)


def check_key_size(content: bytes, name: str | Path) -> None:
    """Reading and writing share these limits, so every key that is written can be read."""
    value_count = sum(map(content.count, (b",", b"[", b"{")))
    if len(content) > MAX_KEY_BYTES or value_count > MAX_JSON_VALUES:
        raise InputError(f"{name} exceeds a key's limit of {MAX_KEY_BYTES >> 20} MiB or {MAX_JSON_VALUES:,} values")


def write_key_record(record: KeyRecord, path: str | Path, overwrite: bool) -> None:
    """Atomically write a file that only its owner can read."""
    path = Path(path)
    content = json.dumps(record).encode() + b"\n"
    check_key_size(content, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.reserve_temporary_path(path) as temporary_path:
        with files.create_exclusive(temporary_path, files.PRIVATE_MODE) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            if not overwrite:  # reserve the name, which fails if a file has it, even in a race
                files.create_exclusive(path, files.PRIVATE_MODE).close()
        except FileExistsError:
            raise FileExistsError(f"{path} already exists, and a key is overwritten only on request") from None
        os.replace(temporary_path, path)


def read_key_record(path: str | Path) -> KeyRecord:
    if os.path.getsize(path) > MAX_KEY_BYTES:
        raise InputError(f"{path} is not a key: it exceeds the limit of {MAX_KEY_BYTES >> 20} MiB")
    content = Path(path).read_bytes()
    check_key_size(content, path)
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        record = None
    except MemoryError:
        raise InputError(f"{path} has {len(content) >> 20} MiB, and there is too little memory to parse it") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise InputError(f"{path} is not a key, or is damaged")
    if record.get("version") not in range(1, CUSTOM_SCHEME_VERSION + 1):
        raise InputError(
            f"{path} has key format {record.get('version')}; this release reads 1 to {CUSTOM_SCHEME_VERSION}"
        )
    return record


def describe_saved_key(path: str | Path, is_seeded: bool) -> str:
    advice = "anyone can rebuild it from its seed" if is_seeded else "keep it secret and back it up"
    return f"wrote {path}; {advice}. Its hash, to publish:"
