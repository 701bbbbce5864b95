"""The lines of a plain, gzip or zip file, with size limits and progress."""

import codecs
import contextlib
import gzip
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

from aowkit import console, files
from aowkit.console import InputError

MAX_LINE_LENGTH = 2**20  # characters
MAX_UNCOMPRESSED_BYTES = 8 * 2**30
MAX_COMPRESSION_RATIO = 200  # real logs compress about 5 to 1; this stops a decompression bomb early
CHUNK_BYTES = 2**18
MAX_MEMBERS_IN_MESSAGE = 10


def check_uncompressed_size(path: Path, compressed_size: int, uncompressed_size: int) -> None:
    limit = min(MAX_UNCOMPRESSED_BYTES, max(files.ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * compressed_size))
    if uncompressed_size > limit:
        raise InputError(
            f"{path} exceeds the limit on uncompressed size: {MAX_UNCOMPRESSED_BYTES >> 30} GiB, "
            f"and {MAX_COMPRESSION_RATIO} times its own"
        )


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None
    member: str | None = None  # which file of a zip; needed only if it holds several

    def find_zip_entry(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        entries = [entry for entry in entries if not entry.filename.startswith("__MACOSX/")]
        if any(entry.filename == "xl/workbook.xml" for entry in entries):
            raise InputError(f"{self.path} is an xlsx workbook; save it as CSV, with ids as text")
        matches = [entry for entry in entries if self.member in (None, entry.filename)]
        if len(matches) != 1:
            names = ", ".join(entry.filename for entry in entries[:MAX_MEMBERS_IN_MESSAGE]) or "nothing"
            raise InputError(f"{self.path} must hold one log, but holds {names}; name it with --member")
        return matches[0]

    def iter_chunks(self) -> Iterator[bytes]:
        """The uncompressed bytes."""
        file_size = self.path.stat().st_size
        suffix = self.path.suffix.lower()
        try:
            with contextlib.ExitStack() as stack:
                raw_file = stack.enter_context(self.path.open("rb"))
                stream: IO[bytes] | gzip.GzipFile = gzip.open(raw_file) if suffix == ".gz" else raw_file  # noqa: SIM115
                declared_size = file_size
                if suffix == ".zip":
                    archive = zipfile.ZipFile(raw_file)
                    entry = self.find_zip_entry(archive)
                    stream = archive.open(entry)
                    declared_size = entry.file_size
                progress_bar = stack.enter_context(
                    console.create_progress_bar(f"reading {self.path.name}", file_size, "B")
                )
                bytes_read = 0
                while chunk := stream.read(CHUNK_BYTES):
                    bytes_read += len(chunk)
                    check_uncompressed_size(self.path, file_size, max(declared_size, bytes_read))
                    progress_bar.update(raw_file.tell() - progress_bar.n)
                    yield chunk
        except InputError:
            raise
        except Exception as error:  # each compression method has its own error class
            raise InputError(f"{self.path} is not a complete, readable {suffix} file: {error}") from None

    def _iter_line_blocks(self) -> Iterator[list[str]]:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a text encoding") from None
        decoder = codecs.getincrementaldecoder(self.encoding or "utf-8")()
        partial_line = ""
        line_count = 0
        for chunk in chain(self.iter_chunks(), [b""]):
            try:
                text = partial_line + decoder.decode(chunk, final=not chunk)
                error_line_offset = text.count("\n", 0, text.index("\0")) if "\0" in text else None
            except UnicodeError as error:
                error_line_offset = partial_line.count("\n") + chunk.count(b"\n", 0, getattr(error, "start", 0))
            if error_line_offset is not None:
                raise InputError(
                    f"{self.path}, line {line_count + error_line_offset + 1}: this is not {self.encoding or 'UTF-8'} "
                    "text. Pass --encoding (such as cp1252 or utf-16), or, if it is compressed, name it .gz or .zip"
                )
            lines = io.StringIO(text if line_count else text.removeprefix("\ufeff"), newline="").readlines()
            if lines and len(lines[0]) > MAX_LINE_LENGTH:  # only a line that spans several chunks can be this long
                raise InputError(
                    f"{self.path}, line {line_count + 1}: the line exceeds the limit of {MAX_LINE_LENGTH:,} characters"
                )
            partial_line = lines.pop() if chunk and lines else ""
            line_count += len(lines)
            yield lines

    def iter_lines(self) -> Iterator[str]:
        """Every line, with its ending."""
        return chain.from_iterable(self._iter_line_blocks())

    def read_first_lines(self, count: int) -> list[str]:
        return list(islice(self.iter_lines(), count))
