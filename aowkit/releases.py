"""A directory of numbered releases, and the names of their keys."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aowkit import files
from aowkit.console import InputError
from aowkit.keys import Key

MODEL_FILENAME = "marked.pt"
ORACLE_FILENAME = "oracle.pt"


def sanitize_filename(name: str) -> str:
    """Replace the characters that a shell would need quotes for."""
    return re.sub(r"[^A-Za-z0-9._\x80-\U0010ffff-]", "_", name)


def is_released_model(path: str | Path) -> bool:
    resolved = Path(path).resolve()
    return resolved.name == MODEL_FILENAME and resolved.with_name(files.RELEASE_RECORD).exists()


@dataclass(frozen=True)
class ReleaseDirectory:
    """ROOT/releases/N holds release N, and ROOT/marked.pt is a symbolic link to the latest model."""

    root: Path

    def get_path(self, number: int) -> Path:
        return self.root / "releases" / str(number)

    @property
    def latest_number(self) -> int:
        """0 if there is no release."""
        return max((int(path.name) for path in self.root.glob("releases/*") if path.name.isdecimal()), default=0)

    def read_latest_record(self) -> dict[str, Any]:
        path = self.get_path(self.latest_number) / files.RELEASE_RECORD
        return json.loads(path.read_text()) if path.exists() else {}

    def check_symlink_support(self) -> None:
        with files.reserve_temporary_path(self.root / MODEL_FILENAME) as temporary_path:
            try:
                temporary_path.symlink_to(MODEL_FILENAME)
            except OSError as error:
                raise InputError(
                    f"{self.root} cannot hold symbolic links ({error.strerror}); name another OUT"
                ) from None

    def choose_key_path(self, key_template: Path) -> tuple[Path, str]:
        """The next release's key is STEM.grain-N.key. Returns it, and the tag that its stem ends with.

        If another directory's releases already use that stem, these get the tag -2, -3 and so on.
        """
        number = self.latest_number + 1
        tags = itertools.chain([self.read_latest_record().get("key_tag", "")], (f"-{n}" for n in itertools.count(2)))

        def get_key_path(tag: str) -> Path:
            return key_template.with_name(f"{key_template.stem}{tag}.grain-{number}.key")

        tag = next(tag for tag in tags if not get_key_path(tag).exists())
        return get_key_path(tag), tag

    def add_release(self, staging_directory: Path, record: dict[str, Any]) -> None:
        """Make `staging_directory`, which holds the model, the next release."""
        link = self.root / MODEL_FILENAME
        release_path = self.get_path(self.latest_number + 1)
        release_path.parent.mkdir(exist_ok=True)
        if link.exists() and not link.is_symlink():  # from before releases were numbered
            self.get_path(0).mkdir()
            link.rename(self.get_path(0) / MODEL_FILENAME)
        files.write_text(staging_directory / files.RELEASE_RECORD, json.dumps(record, indent=2) + "\n")
        (staging_directory / MODEL_FILENAME).chmod(0o444)
        staging_directory.rename(release_path)
        with files.reserve_temporary_path(link) as temporary_path:
            temporary_path.symlink_to((release_path / MODEL_FILENAME).relative_to(self.root))
            temporary_path.replace(link)

    def check_latest_release(self, key_template: Path) -> None:
        """A model may be shipped only while it is the one that was watermarked, and its key exists."""
        record = self.read_latest_record()
        model_path = self.get_path(self.latest_number) / MODEL_FILENAME
        if not model_path.exists() or files.hash_path(model_path) != record["model_sha256"]:
            raise InputError(
                f"do not ship {model_path}: it is not the model that was released. Restore that, or name another OUT"
            )
        if record.get("clear_loss"):
            raise InputError(f"do not ship {model_path}: the watermark clearly lowers its recall")
        for name, commitment in record["keys"].items():
            path = Path(name)
            moved_paths = key_template.with_name(path.name), key_template.with_suffix("".join(path.suffixes[-2:]))
            if not any(each.exists() and Key.load(each).commitment == commitment for each in (path, *moved_paths)):
                raise InputError(f"do not ship {model_path}: its key, {path}, is gone. Restore it, or name it with KEY")
