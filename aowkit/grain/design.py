"""Creating a grain key: which items carry the grain, in which directions, and how strongly."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from aowkit import console
from aowkit.console import InputError
from aowkit.grain.keys import BASIS_DTYPE, MAX_QUERY_LENGTH, MAX_WIDTH, STORED_ARRAYS, GrainKey, ReferenceData
from aowkit.grain.queries import Queries, ScoringModel, StateFunction, generate_queries
from aowkit.items import CatalogSummary, ItemIndex
from aowkit.keystore import WatermarkKey

MIN_ITEMS = 40
MAX_ITEMS = 100_000  # the rest of a larger catalog is listed too rarely to give evidence
MAX_EMBEDDING_ENTRIES = 2**25  # items x width, which bounds a key's size for wide models
MAX_ID_BYTES = 64 * 2**20  # the largest arrays take 400 MiB of a key's 512
MIN_QUERIES = 4000
MAX_QUERIES = 20_000
QUERIES_PER_ITEM = 6

SCALE_EXPONENT = -0.4  # an item's grain is proportional to (count + 3)^-0.4: rare items can carry more
SCALE_OFFSET = 3
VARIANCE_FLOORS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # for a direction's variance, as fractions of the mean one
DEFAULT_VARIANCE_FLOOR = 0.2
TARGET_DIVERGENCE = 0.007  # the mean KL divergence that the grain adds to a softmax over the scores
MAX_TIED_DIVERGENCE = 0.014  # in total, where the same embedding also produces the states
MAX_TOP10_CHANGE = 0.11  # the fraction of a served top 10 that the grain may replace
MAX_SHRINK_FACTOR = 0.9  # in each iteration, until the grain meets that limit
UNCALIBRATED_SCORE_FACTOR = 2  # for scores that are not logits, the grain starts this much larger
TRIAL_STATE_COUNT = 1000
CALIBRATION_RANKS = (5, 20)
CALIBRATION_LOGIT_GAP = 1.3  # a softmax model's logits at those ranks differ by about this
HALF_PRECISION_TOLERANCE = 1e-3  # of the largest entry


@dataclass(frozen=True)
class DesignOptions:
    """The arguments of `aow.mark` that size the grain."""

    strength: float
    scores_are_logits: bool
    mean_length: float
    served_states: ArrayLike | None
    compute_states_with: Callable[[np.ndarray, list[list[str]]], ArrayLike] | None


class Distortion(NamedTuple):
    divergence: float  # the mean KL divergence from the unmarked model
    top10_change: float


def create_scoring_model(
    items: list[str], counts: ArrayLike, table: ArrayLike, bias: ArrayLike | None, state_function: StateFunction
) -> ScoringModel:
    """Validate the arguments of `aow.mark`."""
    item_embedding = np.asarray(table, np.float32)
    item_bias = np.asarray(np.zeros(len(items)) if bias is None else bias, np.float32)
    item_counts = np.asarray(counts, float)
    if item_embedding.ndim != 2 or not len(set(items)) == len(items) == len(item_embedding):
        raise InputError(f"table of shape {item_embedding.shape} must have one row for each item, with distinct ids")
    if not item_counts.shape == item_bias.shape == (len(items),) or not (item_counts >= 0).all():
        raise InputError("counts and bias must have one number for each item, and no count may be negative")
    if not np.isfinite(item_embedding).all() or not np.isfinite(item_bias).all():
        raise InputError("table or bias holds NaN or infinity")
    if len(items) < MIN_ITEMS or not 0 < item_embedding.shape[1] <= MAX_WIDTH:
        raise InputError(
            f"grain needs at least {MIN_ITEMS} items and a width of at most {MAX_WIDTH:,}, not {item_embedding.shape}"
        )
    return ScoringModel(items, item_counts, item_embedding, item_bias, state_function)


def select_popular_items(model: ScoringModel) -> ScoringModel:
    """The part of the model that carries the grain, most popular item first."""
    max_items = min(MAX_ITEMS, MAX_EMBEDDING_ENTRIES // model.item_embedding.shape[1])
    rows = np.argsort(-model.counts, kind="stable")[:max_items]
    items = [model.items[row] for row in rows]
    id_bytes = len(json.dumps(items))
    if id_bytes > MAX_ID_BYTES:
        raise InputError(f"the item ids take {id_bytes:,} bytes, and a key holds at most {MAX_ID_BYTES:,}")
    return ScoringModel(
        items, model.counts[rows], model.item_embedding[rows], model.item_bias[rows], model.state_function
    )


def add_to_items(model: ScoringModel, items: Sequence[str], grain: np.ndarray) -> np.ndarray:
    """The model's item embedding, with a row of `grain` added to each of `items`."""
    index = ItemIndex(model.items)
    item_embedding = model.item_embedding.copy()
    item_embedding[[index[item] for item in items]] += grain
    return item_embedding


def calibrate_temperature(model: ScoringModel, mean_length: float, generator: np.random.Generator) -> ScoringModel:
    """For scores that are not logits: the temperature at which the best ones are spaced as logits would be."""
    probabilities = (model.counts + 1) / (model.counts + 1).sum()
    shape = TRIAL_STATE_COUNT, min(round(mean_length), MAX_QUERY_LENGTH)
    sampled_items = generator.choice(len(probabilities), shape, p=probabilities)
    histories = [[model.items[index] for index in dict.fromkeys(row)] for row in sampled_items.tolist()]
    chunks = model.iter_logits(model.compute_states(histories))
    ranked_scores = np.vstack([-np.partition(-scores, CALIBRATION_RANKS)[:, CALIBRATION_RANKS] for _, scores in chunks])
    gap = float(np.median(ranked_scores[:, 0] - ranked_scores[:, 1]))
    if not gap > 0:
        raise InputError("the model gives its best items the same score, so it has no order to watermark")
    return replace(model, temperature=gap / CALIBRATION_LOGIT_GAP)


def compute_noise_std(model: ScoringModel, item_scales: np.ndarray, states: np.ndarray) -> float:
    """The standard deviation that the grain may add to the score of an item of scale 1.

    Small noise adds half of its variance under the softmax to the KL divergence.
    """
    chunks = (np.exp(log_softmax(logits, 1)) for _, logits in model.iter_logits(states))
    variances = np.concatenate([(probabilities * (1 - probabilities)) @ item_scales**2 for probabilities in chunks])
    return model.temperature * math.sqrt(2 * TARGET_DIVERGENCE / max(variances.mean(), np.finfo(np.float32).tiny))


def measure_distortion(
    model: ScoringModel, grain: np.ndarray, states: np.ndarray, new_states: np.ndarray
) -> Distortion:
    watermarked = replace(model, item_embedding=model.item_embedding + grain)
    divergence = 0.0
    kept_fraction = 0.0
    chunks = zip(model.iter_logits(states), watermarked.iter_logits(new_states), strict=True)
    for (_, old_logits), (_, new_logits) in chunks:
        old_top10 = np.argpartition(old_logits, -10)[:, -10:]
        new_top10 = np.argpartition(new_logits, -10)[:, -10:]
        kept_fraction += np.count_nonzero(old_top10[:, :, None] == new_top10[:, None]) / 10
        old_log_probabilities = log_softmax(old_logits, 1)
        log_ratios = old_log_probabilities - log_softmax(new_logits, 1)
        divergence += float((np.exp(old_log_probabilities) * log_ratios).sum())
    return Distortion(divergence / len(states), 1 - kept_fraction / len(states))


def choose_basis(
    served_states: np.ndarray, noise_std: float, floors: Sequence[float], run_trial: Callable[[np.ndarray], Distortion]
) -> tuple[np.ndarray, Distortion]:
    """The matrix that turns signs into grain, (width, width), and the distortion that it causes."""
    variances, directions = np.linalg.eigh(served_states.T.astype(float) @ served_states / len(served_states))
    if not variances[-1] > 0:
        raise InputError("the states or the served vectors are all zeros")
    # Each direction gets an equal part of the noise, so the weak ones get the largest grain. That would distort a
    # tied embedding's input side, so the floor under their variance rises until a trial is within its budget.
    for floor in floors:
        deviations = np.sqrt(np.maximum(variances, floor * variances.mean()))
        basis = noise_std / np.sqrt((variances / deviations**2).sum()) * (directions / deviations).T
        distortion = run_trial(basis)
        if distortion.divergence <= MAX_TIED_DIVERGENCE:
            break
    while distortion.top10_change > MAX_TOP10_CHANGE:
        basis *= min(MAX_SHRINK_FACTOR, MAX_TOP10_CHANGE / distortion.top10_change)
        distortion = run_trial(basis)
        if not basis.astype(np.float32).any():
            raise InputError("the model's top 10 changes even without grain; its scores tie, or its states are random")
    return basis, distortion


def create_reference(
    model: ScoringModel, queries: Queries, item_scales: np.ndarray, basis: np.ndarray, catalog: CatalogSummary
) -> ReferenceData:
    """In the grain's own basis, normalized to fit half precision."""
    states = queries.states @ basis.T
    state_rms = np.sqrt(np.mean(states**2))
    item_embedding = model.item_embedding @ np.linalg.inv(basis) * state_rms
    max_entry = np.abs(item_embedding).max()
    arrays = {
        "item_embedding": item_embedding / max_entry,
        "item_bias": model.item_bias / max_entry,
        "item_scales": item_scales,
        "events": queries.events,
        "spans": queries.spans,
        "states": states / state_rms,
    }
    stored_arrays = {name: arrays[name].astype(dtype) for name, (_, dtype) in STORED_ARRAYS.items()}
    return ReferenceData(tuple(model.items), catalog, **stored_arrays)


def create_key(full_model: ScoringModel, options: DesignOptions, secret: bytes) -> GrainKey:
    """All of the key but its secret follows from the unmarked model alone, which an attacker does not have."""
    model = select_popular_items(full_model)
    generator = np.random.default_rng(list(hashlib.sha256(model.item_embedding.tobytes()).digest()))
    if not options.scores_are_logits:
        model = calibrate_temperature(model, options.mean_length, generator)
    query_count = min(max(MIN_QUERIES, QUERIES_PER_ITEM * len(model.items)), MAX_QUERIES)
    queries = generate_queries(model, query_count, options.mean_length, generator)
    typical_states = queries.states[queries.is_typical]
    served_states = typical_states
    compute_states_with = options.compute_states_with
    if options.served_states is not None:
        served_states = model.validate_states(options.served_states, len(np.asarray(options.served_states)))
        compute_states_with = None  # stored vectors do not change with the embedding

    item_scales = (model.counts + SCALE_OFFSET) ** SCALE_EXPONENT
    trial_signs = item_scales[:, None] * generator.choice([-1.0, 1.0], model.item_embedding.shape)
    trial_states = generator.permutation(served_states)[:TRIAL_STATE_COUNT]
    trial_spans = queries.spans[queries.is_typical][:TRIAL_STATE_COUNT]
    trial_histories = [[model.items[index] for index in queries.events[start:end]] for start, end in trial_spans]

    def run_trial(basis: np.ndarray) -> Distortion:
        """The distortion with other signs. If the embedding also produces the states, that side counts too."""
        grain = (trial_signs @ basis).astype(np.float32)
        if compute_states_with is None:
            return measure_distortion(model, grain, trial_states, trial_states)
        state_function = functools.partial(compute_states_with, add_to_items(full_model, model.items, grain))
        new_states = replace(model, state_function=state_function).compute_states(trial_histories)
        return measure_distortion(model, grain, typical_states[:TRIAL_STATE_COUNT], new_states)

    noise_std = compute_noise_std(model, item_scales, trial_states)
    noise_std *= 1 if options.scores_are_logits else UNCALIBRATED_SCORE_FACTOR
    floors = VARIANCE_FLOORS if options.scores_are_logits and compute_states_with else [DEFAULT_VARIANCE_FLOOR]
    basis, distortion = choose_basis(served_states, noise_std, floors, run_trial)
    if options.strength != 1:
        distortion = run_trial(options.strength * basis)
    source = "the states of generated histories" if options.served_states is None else "the served vectors"
    console.log_message(f"the grain replaces {distortion.top10_change:.1%} of a top 10, measured on {source}")

    catalog = CatalogSummary.from_counts(dict(zip(full_model.items, map(int, full_model.counts), strict=True)))
    reference = create_reference(model, queries, item_scales, basis, catalog)
    return GrainKey(secret, reference, (options.strength * basis).astype(BASIS_DTYPE), distortion.top10_change)


def create_licensee_key(model: ScoringModel, other_key: WatermarkKey, secret: bytes) -> GrainKey:
    """A key with the queries and strength of `other_key`, which must have been made from the same model."""
    if not isinstance(other_key, GrainKey):
        raise InputError(f"only a grain key can share its queries, not a {other_key.scheme} key")
    index = ItemIndex(model.items)
    rows = [index[item] for item in other_key.reference.items]
    width = model.item_embedding.shape[1]
    if min(rows) >= 0 and other_key.basis.shape == (width, width):
        actual = model.item_embedding[rows] @ np.linalg.inv(other_key.basis)  # the reference's, up to a factor
        expected = other_key.reference.item_embedding.astype(float)
        if np.allclose(actual / np.abs(actual).max(), expected / np.abs(expected).max(), atol=HALF_PRECISION_TOLERANCE):
            return GrainKey(secret, other_key.reference, other_key.basis, other_key.top10_change)
    raise InputError("the key to share queries with is of another model; watermark every copy from one unmarked model")
