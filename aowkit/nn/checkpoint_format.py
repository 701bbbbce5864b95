"""A model's file: weights, item ids, item counts, serving rules and provenance, and nothing from any key."""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aowkit import files, releases
from aowkit.console import InputError
from aowkit.nn.base import MAX_SEQUENCE_LENGTH, Config, Recommender
from aowkit.nn.rules import RULES, Rule
from aowkit.nn.serving import Service
from aowkit.provenance import Provenance, hash_item_counts

FORMAT = "aow-model"
VERSION = 3
STORED_CONFIG_NAMES = {"fast": "tuned", "feed_forward_size": "hidden"}
STORED_WEIGHT_NAMES = {  # regular expressions for the transformers' own attributes
    r"^position_embedding$": "position_table",
    r"^(blocks\.\d+)\.output_projection\.": r"\1.mix.",
    r"^(blocks\.\d+)\.feed_forward_in\.": r"\1.expand.",
    r"^(blocks\.\d+)\.feed_forward_out\.": r"\1.contract.",
    r"^(blocks\.\d+)\.feed_forward_norm\.": r"\1.feed_norm.",
}

ModelRegistry = Mapping[str, type[Recommender]]
Record = dict[str, Any]


class UnknownModelError(Exception):
    """A checkpoint names a model that no plugin has registered."""


def get_stored_weight_name(name: str) -> str:
    for pattern, replacement in STORED_WEIGHT_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def to_record(service: Service) -> Record:
    rules = [
        (name, to_record(other) if isinstance(other, Service) else None, setting)
        for name, setting, other in service.rules
    ]
    architecture = asdict(service.model.config)
    return {
        "format": FORMAT,
        "version": VERSION,
        "architecture": {STORED_CONFIG_NAMES.get(name, name): value for name, value in architecture.items()},
        "dataset": service.dataset,
        "items": json.dumps(service.items),  # one string, because weights_only unpickles long lists slowly
        "counts": service.counts,
        "weights": {get_stored_weight_name(name): tensor.cpu() for name, tensor in service.model.state_dict().items()},
        "rules": rules,
        "provenance": asdict(service.provenance),
    }


def serialize_record(record: Record) -> bytes:
    """torch.save would report a full disk with its own error class, so it writes to memory."""
    buffer = io.BytesIO()
    torch.save(record, buffer)
    return buffer.getvalue()


def save_checkpoint(service: Service, path: str | Path) -> None:
    with files.open_atomic(path) as file:
        file.write(serialize_record(to_record(service)))


def read_record(path: str | Path) -> tuple[Record | None, int]:
    """The dictionary that torch.save wrote, or None for any other file, and its size. No code in the file is run."""
    with open(path, "rb") as file:
        try:
            size = files.get_uncompressed_size(file)
            if zipfile.ZipFile(file).testzip():  # torch does not verify the checksums
                return None, 0
            file.seek(0)
            record = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a foreign file can make the unpickler raise nearly anything
            return None, 0
    return record if isinstance(record, dict) else None, size


def is_exported_program(path: str | Path) -> bool:
    try:
        return any(name.endswith("/archive_format") for name in zipfile.ZipFile(path).namelist())
    except zipfile.BadZipFile:
        return False


def read_config(record: Record, item_count: int, file_size: int) -> Config:
    """Sizes are checked against the file's before anything is built, so a small file cannot demand much memory."""
    field_names = {stored_name: name for name, stored_name in STORED_CONFIG_NAMES.items()}
    config = Config(**{field_names.get(name, name): value for name, value in record["architecture"].items()})
    if min(config.width, config.blocks, config.heads, config.feed_forward_size) < 1 or config.width % config.heads:
        raise InputError(f"invalid architecture: width={config.width}, blocks={config.blocks}, heads={config.heads}")
    min_weight_count = (item_count + config.blocks * (config.width + config.feed_forward_size)) * config.width
    is_too_large = min_weight_count > file_size or config.blocks > len(record["weights"])
    if is_too_large or not 2 <= config.max_len <= MAX_SEQUENCE_LENGTH:
        raise InputError("it declares a larger model than it holds")
    return config


def read_rules(record: Record, file_size: int, models: ModelRegistry, device: torch.device) -> tuple[Rule, ...]:
    if record["version"] == 1:  # it stored two rules as fields of their own
        stored_rules = [("block", None, record["blocked"])] if record["blocked"].numel() else []
        stored_rules += [("shuffle", None, record["shuffled"])] if record["shuffled"] else []
    else:
        stored_rules = record["rules"]
    rules = []
    for name, other_record, setting in stored_rules:
        if name not in RULES or (isinstance(setting, Tensor) and setting.numel() > file_size):
            raise InputError("a serving rule is unknown or too large")
        other = from_record(other_record, file_size // len(stored_rules), models, device) if other_record else None
        rules.append(Rule(name, setting, other))
    return tuple(rules)


def read_provenance(record: Record, popularity: dict[str, int]) -> Provenance:
    if record["version"] == VERSION:
        return Provenance(**record["provenance"])
    has_held_out_items = sum(popularity.values()) < record["dataset"]["interactions"]
    return Provenance(hash_item_counts(popularity) if has_held_out_items else None)


def from_record(record: Record, file_size: int, models: ModelRegistry, device: torch.device) -> Service:
    items = json.loads(record["items"])
    counts = record["counts"]
    config = read_config(record, len(items), file_size)
    if counts.shape != (len(items),) or not all(isinstance(item, str) for item in items):
        raise InputError("its items and counts do not match")
    if config.model not in models:
        raise UnknownModelError(config.model)
    model = models[config.model](config, counts)
    weight_names = {get_stored_weight_name(name): name for name in model.state_dict()}
    model.load_state_dict({weight_names.get(name, name): tensor for name, tensor in record["weights"].items()})
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError("some of its weights are NaN or infinite")
    rules = read_rules(record, file_size, models, device)
    provenance = read_provenance(record, dict(zip(items, counts.tolist(), strict=True)))
    return Service(model.to(device).eval(), items, counts, record["dataset"], rules, provenance)


def load_checkpoint(path: str | Path, models: ModelRegistry, device: torch.device) -> Service:
    record, file_size = read_record(path)
    if record is None and is_exported_program(path):
        raise InputError(
            f"{path} is an exported program, and loading one can run its author's code. "
            "Name the checkpoint that it was exported from, or serve it and check that with --url or --suspect"
        )
    if record is None or record.get("format") != FORMAT:
        raise InputError(f"{path} is not a checkpoint written by this tool, or is truncated or damaged")
    if record.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{path} has checkpoint format {record.get('version')}; this release reads 1 to {VERSION}")
    try:
        service = from_record(record, file_size, models, device)
    except UnknownModelError as error:
        raise InputError(
            f"{path} needs the model {error.args[0]!r:.100}; pass --plugin with the file that registers it"
        ) from None
    except (KeyError, TypeError, AttributeError, RuntimeError):
        raise InputError(f"{path} is a damaged checkpoint: its parts are inconsistent") from None
    except ValueError as error:
        raise InputError(f"{path} is a damaged checkpoint: {error}") from None
    service.provenance.has_grain |= releases.is_released_model(path)  # formats 1 and 2 do not record it
    return service
