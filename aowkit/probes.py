"""Probes, and the secret's draws that choose their targets."""

import hmac
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from aowkit.console import InputError
from aowkit.items import History, parse_strings
from aowkit.keystore import hash_json


@dataclass(frozen=True)
class Probe:
    """One query for a suspect. The secret drew the target uniformly from the candidates."""

    history: History
    candidates: tuple[str, ...]
    target: str

    @property
    def sequence(self) -> History:
        return (*self.history, self.target)

    def to_record(self) -> dict[str, object]:
        """These names are hashed into commitments."""
        return {"history": self.history, "candidates": self.candidates, "target": self.target}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        (target,) = parse_strings([record["target"]])
        return cls(parse_strings(record["history"]), parse_strings(record["candidates"]), target)


def draw_index(secret: bytes, context: bytes, sequence_index: int, choice_count: int) -> int:
    """A uniform draw from range(choice_count) that nobody can predict without the secret."""
    return int.from_bytes(hmac.digest(secret, context + sequence_index.to_bytes(8), "sha256")) % choice_count


class Draws:
    """The secret's choices, recorded as probes. A step extends each of several sequences by one item.

    Each draw depends on everything fixed so far, so changing any part of a step redraws all of it. The paper's key
    also fixes its `picks` beforehand: for each step, None to draw, or the owner's own target for each sequence.
    """

    def __init__(self, secret: bytes, picks: Sequence[Sequence[str] | None] = (None,)) -> None:
        self.secret = secret
        self.picks = picks
        self.context = b""
        self.steps: list[tuple[Probe, ...]] = []

    def shuffle_items(self, items: Iterable[str]) -> list[str]:
        """In an order that only the secret determines."""
        return sorted(items, key=lambda item: hmac.digest(self.secret, hash_json(["aow-starts", item]), "sha256"))

    def get_picks(self, step_index: int) -> Sequence[str] | None:
        return self.picks[step_index] if step_index < len(self.picks) else None

    def extend(self, sequences: Sequence[Sequence[str]], candidates: Sequence[Sequence[str]]) -> list[list[str]]:
        """Each sequence with one more item, drawn uniformly from its own list in `candidates`."""
        if self.steps and list(map(tuple, sequences)) != [probe.sequence for probe in self.steps[-1]]:
            raise InputError("each step must extend the sequences of the step before, all of them and unchanged")
        initial_context = hash_json(["aow-draws", len(sequences), [picks is not None for picks in self.picks]])
        self.context = hash_json([(self.context or initial_context).hex(), sequences, candidates])
        picks = self.get_picks(len(self.steps))
        probes = []
        for index, (history, choices) in enumerate(zip(sequences, candidates, strict=True)):
            if not history or not choices or len(set(choices).difference(history)) < len(choices):
                raise InputError("a probe needs a history, and candidates that are distinct and outside it")
            target = picks[index] if picks else choices[draw_index(self.secret, self.context, index, len(choices))]
            if target not in choices:
                step_number = len(self.steps) + 1
                raise InputError(
                    f"{target!r} is not a candidate at step {step_number}; pick one of: {' '.join(choices)}"
                )
            probes.append(Probe(tuple(history), tuple(choices), target))
        self.steps.append(tuple(probes))
        return [list(probe.sequence) for probe in probes]

    def choose(self, sequence: list[str], candidates: list[str]) -> str:
        """The next item, for a key of one sequence."""
        return self.extend([sequence], [candidates])[0][-1]
