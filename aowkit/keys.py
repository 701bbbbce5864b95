"""Keys made of probes, as the paper's and the spread scheme's are, and loading a key of any kind."""

from __future__ import annotations

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aowkit.console import InputError
from aowkit.items import CatalogSummary, History, ItemIndex, parse_strings, report_missing_items
from aowkit.keystore import (
    CUSTOM_SCHEME_VERSION,
    FORMAT,
    GRAIN_VERSION,
    PROBE_VERSION,
    KeyRecord,
    WatermarkKey,
    hash_json,
    read_key_record,
)
from aowkit.options import Options
from aowkit.probes import Draws, Probe


def bind_secret(secret: bytes, options: Options, probe_steps: Sequence[int] | None) -> bytes:
    """The secret that a CustomScheme draws with. An accuser who changes the choice of probes redraws every target."""
    return hmac.digest(secret, hash_json(["aow-scheme", options, probe_steps]), "sha256")


@dataclass(frozen=True, repr=False)
class Key(WatermarkKey):
    """Sequences of probes: each step's history is the one before plus its target. The paper's key is one sequence."""

    scheme: str
    secret: bytes
    steps: tuple[tuple[Probe, ...], ...]  # [step][sequence]
    is_picked: tuple[bool, ...]  # for each step, whether the owner chose its targets, which are then no evidence
    catalog: CatalogSummary
    options: Options | None = None  # of a CustomScheme; None for any other
    probe_steps: tuple[int, ...] | None = None  # the steps, from 1, that a CustomScheme tests; None for all

    @staticmethod
    def from_draws(scheme: str, draws: Draws, sequences: Sequence[Sequence[str]], counts: Mapping[str, int]) -> Key:
        """Sequences that were made without any draw can be embedded and measured, but are no evidence."""
        if not draws.steps:
            if len(set(map(len, sequences))) != 1 or len(sequences[0]) < 2:
                raise InputError("a scheme must return a list of sequences of one length, which is at least 2")
            for end in range(1, len(sequences[0])):
                draws.extend([sequence[:end] for sequence in sequences], [[sequence[end]] for sequence in sequences])
        is_picked = tuple(draws.get_picks(step_index) is not None for step_index in range(len(draws.steps)))
        key = Key(scheme, draws.secret, tuple(draws.steps), is_picked, CatalogSummary.from_counts(counts))
        if key.sequences != list(map(tuple, sequences)):
            raise InputError("a scheme must return the sequences that it drew; give a fixed item as the only candidate")
        return key

    @property
    def probes(self) -> list[Probe]:
        return [probe for step in self.select_probe_steps().steps for probe in step]

    def select_probe_steps(self) -> Key:
        """This key without the steps that it does not test."""
        if self.probe_steps is None:
            return self
        steps = tuple(self.steps[number - 1] for number in self.probe_steps)
        return replace(self, steps=steps, is_picked=(False,) * len(steps), probe_steps=None)

    @property
    def sequences(self) -> list[History]:
        """Each watermark sequence, from its first item to its last target."""
        return [probe.sequence for probe in self.steps[-1]]

    @property
    def watermark_items(self) -> set[str]:
        return {item for sequence in self.sequences for item in sequence}

    @property
    def known_items(self) -> set[str]:
        return {item for probe in self.probes for item in (*probe.history, *probe.candidates)}

    @property
    def commitment(self) -> str:
        return hash_json(self._get_committed_fields()).hex()

    def check_integrity(self) -> None:
        """Draw every target again. Otherwise an accuser could write a suspect's own responses in as targets."""
        if not self.steps or not self.steps[0] or len(self.is_picked) != len(self.steps):
            raise InputError("the key has been edited: its steps are incomplete")
        picks = [
            [probe.target for probe in step] if is_picked else None
            for step, is_picked in zip(self.steps, self.is_picked, strict=True)
        ]
        if self.probe_steps is not None:
            valid_steps = sorted(set(self.probe_steps) & set(range(1, len(self.steps) + 1)))
            if not valid_steps or list(self.probe_steps) != valid_steps:
                raise InputError(f"probe steps {self.probe_steps} must be distinct, and from 1 to {len(self.steps)}")
        secret = self.secret if self.options is None else bind_secret(self.secret, self.options, self.probe_steps)
        draws = Draws(secret, picks) if self.scheme == "paper" else Draws(secret)
        sequences: Sequence[Sequence[str]] = [probe.history for probe in self.steps[0]]
        for step in self.steps:
            if len(step) == len(sequences):
                sequences = draws.extend(sequences, [probe.candidates for probe in step])
        if tuple(draws.steps) != self.steps or (any(self.is_picked) and self.scheme != "paper"):
            raise InputError("the key has been edited: its targets are not the ones that its secret draws")

    def check_catalog(self, counts: Mapping[str, int], source_name: str) -> None:
        self.catalog.check_counts(counts, "the key", source_name)
        report_missing_items(self.watermark_items, ItemIndex(counts), "the key", source_name)

    def _get_committed_fields(self) -> KeyRecord:
        fields = {
            "format": FORMAT,
            "version": PROBE_VERSION,
            "scheme": self.scheme,
            "secret": self.secret.hex(),
            "picked": self.is_picked,
            "catalogue": self.catalog.to_record(),
            "steps": [[probe.to_record() for probe in step] for step in self.steps],
        }
        if self.options is None:
            return fields
        return fields | {"version": CUSTOM_SCHEME_VERSION, "options": self.options, "probe_steps": self.probe_steps}

    def to_record(self) -> KeyRecord:
        return self._get_committed_fields() | {"commitment": self.commitment}

    @staticmethod
    def from_record(record: KeyRecord) -> Key:
        (scheme,) = parse_strings([record["scheme"]])
        steps = tuple(tuple(map(Probe.from_record, step)) for step in record["steps"])
        catalog = CatalogSummary.from_record(record["catalogue"])
        key = Key(scheme, bytes.fromhex(record["secret"]), steps, tuple(map(bool, record["picked"])), catalog)
        if record["version"] == PROBE_VERSION:
            return key
        probe_steps = None if record["probe_steps"] is None else tuple(map(int, record["probe_steps"]))
        return replace(key, options=dict(record["options"]), probe_steps=probe_steps)

    @staticmethod
    def load(path: str | Path) -> WatermarkKey:
        """The key in a file, of any kind."""
        record = read_key_record(path)
        try:
            key = parse_key_record(record)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise InputError(f"{path} is not a key, or is damaged") from None
        if key.commitment != record.get("commitment"):
            raise InputError(f"{path}: the key has been edited: it no longer matches its own hash")
        key.check_integrity()
        return key

    @staticmethod
    def load_probe_key(path: str | Path) -> Key:
        """For the uses that need probes: embedding a key, injecting it, and measuring its validity."""
        key = Key.load(path)
        if not isinstance(key, Key):
            raise InputError(f"{path} is a grain key, which has no probes; mark.py applies it and verify.py checks it")
        return key


def parse_key_record(record: KeyRecord) -> WatermarkKey:
    if record["version"] in (PROBE_VERSION, CUSTOM_SCHEME_VERSION):
        return Key.from_record(record)
    from aowkit.grain import keys, version2  # only these need numpy

    return keys.GrainKey.from_record(record) if record["version"] == GRAIN_VERSION else version2.parse_record(record)
