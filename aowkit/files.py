"""Atomic writes that never replace a key or evidence, file locks, hashes, and limits on archives."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from aowkit.console import InputError

PRIVATE_MODE = 0o600  # before the umask
DEFAULT_MODE = 0o666
MAX_SCANNED_BYTES = 256 * 2**20  # of an existing file, to recognize its format
HEAD_BYTES = 4096
ALWAYS_ALLOWED_BYTES = 32 * 2**20  # an archive may decompress to this size, however small it is
MAX_COMPRESSION_RATIO = 10  # beyond that; the archives that this tool writes are not compressed
RELEASE_RECORD = "release.json"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
KEY_PATTERN = rb'"format"\s*:\s*"aow-key"'
RESPONSES_PATTERN = rb'"history"\s*:[^{}]*"items"\s*:|"transcript"\s*:\s*\d'


def describe_irreplaceable_file(path: Path, may_replace_key: bool) -> str | None:
    """What the file is, if it could never be made again. Any layout or encoding of its JSON is recognized."""
    directory = path.resolve().parent
    if directory.name.isdecimal() and any(directory.parent.glob(f"*/{RELEASE_RECORD}")):
        return "part of a release"
    with path.open("rb") as file:
        if not file.read(HEAD_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):  # after a BOM or spaces
            return None
        file.seek(0)
        content = file.read(MAX_SCANNED_BYTES).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros
    if re.search(KEY_PATTERN, content):
        return None if may_replace_key else "a watermark key"
    return "a transcript or a file of responses" if re.search(RESPONSES_PATTERN, content) else None


def check_output_path(path: str | Path, *input_paths: str | Path | None, may_replace_key: bool = False) -> None:
    """Before any long work, refuse an output that is a directory, an input of the same command, a key or evidence."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory; name a file to write")
    if path.is_file():
        if any(source and Path(source).exists() and path.samefile(source) for source in input_paths):
            raise InputError(f"{path} is also an input; name another file to write")
        if description := describe_irreplaceable_file(path, may_replace_key):
            raise InputError(f"{path} is {description}, which is never overwritten; name another file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not writable")


def create_exclusive(path: str | Path, mode: int) -> IO[bytes]:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


@contextlib.contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """An unused path in the directory of `path`. Whatever is left there is removed."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield temporary_path
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS and not error.filename:  # a failed write does not name its file
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def open_atomic(path: str | Path, private: bool = False) -> Iterator[IO[Any]]:
    """A binary file that is renamed to `path` only once it is complete."""
    check_output_path(path)
    with reserve_temporary_path(Path(path)) as temporary_path:
        with create_exclusive(temporary_path, PRIVATE_MODE if private else DEFAULT_MODE) as file:
            yield file
        temporary_path.replace(path)


def write_text(path: str | Path, text: str, private: bool = False) -> None:
    with open_atomic(path, private) as file:
        file.write(text.encode())


def try_lock(file: IO[Any]) -> bool:
    """Lock a file until this process closes it or ends. Returns False if another process holds the lock."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except ImportError:  # Windows, where only checks of a suspect are run
        return True
    except BlockingIOError:
        return False
    except OSError as error:
        raise InputError(
            f"{file.name} cannot be locked ({error.strerror}), so a second run could not be excluded. "
            "Use a file system that supports flock; Lustre needs the mount option flock, and NFS its lock daemon"
        ) from None
    return True


@contextlib.contextmanager
def lock_directory(directory: Path, mode: int = 0o777) -> Iterator[IO[str]]:
    """Create a directory, and refuse a second run in it while this one lasts."""
    directory.mkdir(mode, parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as lock:
        if not try_lock(lock):
            raise InputError(f"another run is working in {directory}; wait for it, or name another OUT")
        yield lock


def hash_path(path: str | Path) -> str:
    """The SHA-256 of a file, or of all the files in a directory."""
    if os.path.isdir(path):
        entries = (f"{entry.name} {hash_path(entry)}" for entry in sorted(Path(path).iterdir()))
        return hashlib.sha256(os.fsencode("\n".join(entries))).hexdigest()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_uncompressed_size(file: IO[bytes]) -> int:
    """Of a zip archive, as checkpoints and prepared data are. Raises BadZipFile if it exceeds the limit."""
    size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * os.fstat(file.fileno()).st_size):
        raise zipfile.BadZipFile
    file.seek(0)
    return size
