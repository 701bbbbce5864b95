"""Queries that resemble real histories, so that an attacker cannot serve only them from another model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from aowkit import console
from aowkit.console import InputError
from aowkit.grain.keys import MAX_QUERY_LENGTH

MIN_SEQUENCE_COUNT = 500
MIN_QUERY_LENGTH = 10  # or half of the users' mean; real services give short histories a popular list
INVERSE_TEMPERATURE_RANGE = (1.0, 1.4)
POPULARITY_EXPONENT_RANGE = (-0.2, 0.6)  # probabilities are divided by count to this power; rare items carry most grain
SCORES_PER_CHUNK = 2**21

StateFunction = Callable[[list[list[str]]], ArrayLike]  # a row for each history of ids


@dataclass(frozen=True)
class ScoringModel:
    """Item i scores state . item_embedding[i] + item_bias[i]."""

    items: list[str]
    counts: np.ndarray  # (item_count,)
    item_embedding: np.ndarray  # (item_count, width)
    item_bias: np.ndarray  # (item_count,)
    state_function: StateFunction
    temperature: float = 1.0  # the scores divided by this are logits

    def compute_states(self, histories: list[list[str]]) -> np.ndarray:
        return self.validate_states(self.state_function(histories), len(histories))

    def validate_states(self, states: ArrayLike, row_count: int) -> np.ndarray:
        array = np.asarray(states, np.float32)
        expected_shape = (row_count, self.item_embedding.shape[1])
        if not row_count or array.shape != expected_shape or not np.isfinite(array).all():
            raise InputError(
                f"states and served vectors must be finite rows as wide as the table: "
                f"{expected_shape}, not {array.shape}"
            )
        return array

    def iter_logits(self, states: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        chunk_size = max(1, SCORES_PER_CHUNK // len(self.items))
        for start in range(0, len(states), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = states[chunk] / self.temperature @ self.item_embedding.T
            logits += self.item_bias / self.temperature
            yield chunk, logits


@dataclass(frozen=True)
class Queries:
    events: np.ndarray  # (event_count,) the generated sequences, concatenated
    spans: np.ndarray  # (query_count, 2) each is a prefix of one sequence
    states: np.ndarray  # (query_count, width)
    is_typical: np.ndarray  # (query_count,) whether its sequence favors rare items no more than users do


def sample_sequence_lengths(
    query_count: int, mean_length: float, max_length: int, generator: np.random.Generator
) -> tuple[np.ndarray, int]:
    """The lengths of enough sequences for `query_count` queries, longest first, and the minimum query length."""
    min_length = int(min(MIN_QUERY_LENGTH, max(2, mean_length / 2), max_length))
    prefix_counts = generator.geometric(1 / max(1, mean_length - min_length + 1), max(query_count, MIN_SEQUENCE_COUNT))
    prefix_counts = np.minimum(prefix_counts, max_length - min_length + 1)
    sequence_count = max(MIN_SEQUENCE_COUNT, prefix_counts.cumsum().searchsorted(query_count) + 1)
    return np.sort(prefix_counts[:sequence_count])[::-1] + min_length - 1, min_length


def sample_from_softmax(logits: np.ndarray, generator: np.random.Generator) -> list[int]:
    """One column of each row. Overwrites `logits`."""
    logits -= logits.max(1, keepdims=True)
    cumulative = np.exp(logits, out=logits).cumsum(1)
    points = generator.random(len(cumulative), np.float32) * cumulative[:, -1]
    return [row.searchsorted(point, "right") for row, point in zip(cumulative, points, strict=True)]


def generate_queries(
    model: ScoringModel, query_count: int, mean_length: float, generator: np.random.Generator
) -> Queries:
    """Generate sequences from the model, one unseen item at a time. As with a real user, each prefix is a query.

    Each sequence samples its own inverse temperature and popularity exponent, so that some of them pass any test for
    real users.
    """
    max_length = min(MAX_QUERY_LENGTH, len(model.items) // 2)
    lengths, min_length = sample_sequence_lengths(query_count, mean_length, max_length, generator)
    inverse_temperatures = generator.uniform(*INVERSE_TEMPERATURE_RANGE, (len(lengths), 1)).astype(np.float32)
    exponents = generator.uniform(*POPULARITY_EXPONENT_RANGE, (len(lengths), 1)).astype(np.float32)
    log_counts = np.log1p(model.counts, dtype=np.float32)
    prefixes = [(index, end) for index, length in enumerate(lengths) for end in range(min_length, length + 1)]
    sequence_indices, query_lengths = generator.permutation(prefixes)[:query_count].T

    sequences = np.zeros((len(lengths), lengths[0]), int)
    sequences[:, 0] = [
        sample_from_softmax((1 - 2 * exponent) * log_counts[None], generator)[0] for exponent in exponents
    ]
    ids = np.array(model.items, object)
    query_states = np.empty((query_count, model.item_embedding.shape[1]), np.float32)
    with console.create_progress_bar("generating queries", int(lengths.sum())) as progress_bar:
        for length in range(1, lengths[0] + 1):
            states = model.compute_states(ids[sequences[lengths >= length, :length]].tolist())
            query_states[query_lengths == length] = states[sequence_indices[query_lengths == length]]
            unfinished_count = np.count_nonzero(lengths > length)
            for chunk, logits in model.iter_logits(states[:unfinished_count]):
                rows = np.arange(unfinished_count)[chunk]
                logits *= inverse_temperatures[rows]
                logits -= exponents[rows] * log_counts
                np.put_along_axis(logits, sequences[rows, :length], -np.inf, 1)
                sequences[rows, length] = sample_from_softmax(logits, generator)
            progress_bar.update(len(states))

    events = sequences[np.arange(lengths[0]) < lengths[:, None]]
    starts = (lengths.cumsum() - lengths)[sequence_indices]
    is_typical = exponents[sequence_indices, 0] <= -POPULARITY_EXPONENT_RANGE[0]
    return Queries(events, np.column_stack([starts, starts + query_lengths]), query_states, is_typical)
