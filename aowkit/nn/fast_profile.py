"""The fast profile: hyperparameters that adapt to the data's size and sparsity. docs/reproduction.md lists them.

Each number here was tuned on the validation items of ML-1M, ML-100K, Beauty and a subset of Steam.
"""

import math
from dataclasses import replace

from aowkit.logs.dataset import DatasetSummary
from aowkit.nn.training_config import TrainingConfig

MAX_LEN = 32  # longer histories help little, and a CPU is fastest at multiples of 32

# The shape of the data
DENSE_EVENTS_PER_ITEM = 300  # as in ML-1M
SPARSE_EVENTS_PER_ITEM = 30  # data with fewer counts as sparse
MAX_SPARSITY = 50  # Beauty has this many times fewer events per item than ML-1M; regularization grows no further
SHORT_EVENTS_PER_USER = 40

# The oracle's budget
MAX_TOKENS_PER_BATCH = 4096
MIN_TOKENS_PER_BATCH = 256
MIN_STEPS_PER_EPOCH = 32
EPOCHS_AT_ONE_MILLION_EVENTS = 8
SPARSE_EPOCH_FACTOR = 1.3  # strong regularization slows learning
CAUSAL_EPOCH_FACTOR = 0.75  # a causal model learns at every position
MAX_EPOCHS = 20
MIN_STEPS = 400
LONG_HISTORY_MIN_STEPS = 1920  # long histories keep gaining for as many steps as ML-1M's oracle takes
LONG_HISTORY_MAX_EPOCHS = 60  # unless that needs more epochs than this

# A run from trained weights
WARM_START_FRACTION = 0.4  # of the oracle's epochs, and of its learning rate
MIN_WARM_START_STEPS = 300
MAX_WARM_START_STEPS = 900  # this embeds a watermark on ML-20M, in a fifth of an epoch
SHORT_RUN_STEPS = 400  # a shorter run embeds the whole watermark only at a higher learning rate
SHORT_RUN_LEARNING_RATE_FRACTION = 0.7

# The schedule and validation
WARMUP_FRACTION = 0.03  # of the steps
FINAL_LEARNING_RATE_FRACTION = 0.01
VALIDATION_COUNT = 5  # in a run
MIN_VALIDATION_SIZE = 500  # users
MAX_VALIDATION_SIZE = 10_000
MAX_VALIDATION_SCORES = 2**27  # users x items, so that training still takes most of the time

NEGATIVE_COUNT = 1023  # with the target, a power of two
MAX_CAUSAL_FULL_SOFTMAX_ITEMS = 2048  # a causal model makes far more predictions in a step
MAX_CLOZE_FULL_SOFTMAX_ITEMS = 4096
MAX_FINETUNING_TOKENS_PER_BATCH = 1024


def is_sparse(summary: DatasetSummary) -> bool:
    return summary["interactions"] < SPARSE_EVENTS_PER_ITEM * summary["items"]


def has_short_histories(summary: DatasetSummary) -> bool:
    return summary["interactions"] <= SHORT_EVENTS_PER_USER * summary["users"]


def get_tokens_per_batch(summary: DatasetSummary) -> int:
    return min(MAX_TOKENS_PER_BATCH, max(MIN_TOKENS_PER_BATCH, summary["interactions"] // MIN_STEPS_PER_EPOCH))


def get_epochs_per_step(summary: DatasetSummary) -> float:
    return min(1, get_tokens_per_batch(summary) / summary["interactions"])


def get_oracle_epochs(summary: DatasetSummary, is_causal: bool) -> float:
    """Before rounding. The number of steps grows with the square root of the data's size."""
    epochs_per_step = get_epochs_per_step(summary)
    epochs = EPOCHS_AT_ONE_MILLION_EVENTS * math.sqrt(1e6 / summary["interactions"])
    if is_sparse(summary):
        epochs *= SPARSE_EPOCH_FACTOR
    epochs = min(MAX_EPOCHS, epochs)
    if not has_short_histories(summary):
        epochs = max(epochs, min(LONG_HISTORY_MAX_EPOCHS, LONG_HISTORY_MIN_STEPS * epochs_per_step))
    if is_causal and not is_sparse(summary):
        epochs *= CAUSAL_EPOCH_FACTOR
    return max(epochs, MIN_STEPS * epochs_per_step)


def get_oracle_config(summary: DatasetSummary, is_causal: bool, max_len: int) -> TrainingConfig:
    # The fewer events an item has, the more it overfits.
    sparsity = min(max(1, DENSE_EVENTS_PER_ITEM * summary["items"] / summary["interactions"]), MAX_SPARSITY)
    dropout = min(0.3, 0.15 * math.log(sparsity))
    is_memorizable = has_short_histories(summary) and not is_sparse(summary)  # so BERT4Rec needs more corruption
    max_full_softmax_items = MAX_CAUSAL_FULL_SOFTMAX_ITEMS if is_causal else MAX_CLOZE_FULL_SOFTMAX_ITEMS
    return TrainingConfig(
        epochs=max(2, round(get_oracle_epochs(summary, is_causal))),
        learning_rate=0.01 / sparsity ** (1 / 6),
        batch_size=max(1, get_tokens_per_batch(summary) // max_len),
        dropout=dropout * (1 if is_causal else 1 / 3),  # BERT4Rec's masking already regularizes it
        attention_dropout=0,
        weight_decay=0.15 * math.sqrt(sparsity),
        betas=(0.8, 0.98),
        negative_count=NEGATIVE_COUNT if summary["items"] > max_full_softmax_items else 0,
        mask_probability=0.4 if is_memorizable else 0.3 if has_short_histories(summary) else 0.25,
        last_item_mask_probability=0.5,
        random_token_probability=0.1 if is_memorizable else 0,
        keep_token_probability=0,
        generated_length=50,
        is_fast=True,
    )


def get_warm_start_config(oracle: TrainingConfig, summary: DatasetSummary, is_causal: bool) -> TrainingConfig:
    """For a watermarked, control or GRO run. It is bounded in steps, and within those bounds takes whole epochs."""
    steps_per_epoch = 1 / get_epochs_per_step(summary)
    oracle_epochs = get_oracle_epochs(summary, is_causal)
    epochs = round(max(2, WARM_START_FRACTION * oracle_epochs, MIN_WARM_START_STEPS / steps_per_epoch))
    if epochs * steps_per_epoch > MAX_WARM_START_STEPS:
        # After a high learning rate, a short run cannot recover what a long oracle had learned.
        fraction = min(WARM_START_FRACTION, MAX_WARM_START_STEPS / (oracle.epochs * steps_per_epoch))
        return replace(oracle, steps=MAX_WARM_START_STEPS, learning_rate=fraction * oracle.learning_rate)
    is_short_run = epochs * steps_per_epoch < SHORT_RUN_STEPS
    fraction = SHORT_RUN_LEARNING_RATE_FRACTION if is_short_run else WARM_START_FRACTION
    return replace(oracle, epochs=epochs, learning_rate=fraction * oracle.learning_rate)


def get_student_config(oracle: TrainingConfig, summary: DatasetSummary) -> TrainingConfig:
    student = replace(oracle, epochs=3, learning_rate=0.015, batch_size=256, dropout=0.0, weight_decay=0.2)
    student = replace(student, num_generated_sequences=min(student.num_generated_sequences, summary["items"]))
    if is_sparse(summary):
        return replace(student, epochs=1, muon_update_rms=0.4, use_spectral_init=True)
    return student


def get_config(summary: DatasetSummary, job: str, is_causal: bool, max_len: int, is_warm_start: bool) -> TrainingConfig:
    oracle = get_oracle_config(summary, is_causal, max_len)
    if job == "distill":
        return get_student_config(oracle, summary)
    if job == "finetune":  # section 4.3: as many epochs as training
        tokens_per_batch = min(get_tokens_per_batch(summary), MAX_FINETUNING_TOKENS_PER_BATCH)
        return replace(oracle, learning_rate=oracle.learning_rate / 2, batch_size=max(1, tokens_per_batch // max_len))
    if job == "update":  # a budget in epochs, so that it sees every new event, and few new events change little
        epochs = round(max(2, WARM_START_FRACTION * get_oracle_epochs(summary, is_causal)))
        return replace(oracle, epochs=epochs, learning_rate=WARM_START_FRACTION * oracle.learning_rate)
    return get_warm_start_config(oracle, summary, is_causal) if is_warm_start else oracle


def get_learning_rate_factor(progress: float) -> float:
    """A brief linear warmup, then a linear decay. `progress` runs from 0 to 1."""
    return min(progress / WARMUP_FRACTION, 1 + FINAL_LEARNING_RATE_FRACTION - progress)


def get_max_validation_size(item_count: int) -> int:
    return max(MIN_VALIDATION_SIZE, min(MAX_VALIDATION_SIZE, MAX_VALIDATION_SCORES // item_count))
