"""Training histories as batches of next-item examples.

All shapes are known in advance, so batches are built on the model's device without synchronizing with it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aowkit.console import InputError
from aowkit.nn.base import Batch
from aowkit.nn.distributed import get_rank_and_world_size, get_world_size
from aowkit.nn.sequences import Sequences
from aowkit.nn.training_config import TrainingConfig

ROWS_PER_GROUP = 2**12  # the batches of many steps are built together, to amortize the overhead


class TrainingBatch(NamedTuple):
    inputs: Batch
    targets: Tensor  # (batch_size, prediction_count)
    weights: Tensor  # (batch_size, prediction_count); they sum to 1 in each step, across all processes


class TokenRows(NamedTuple):
    """Each tensor is (row_count, length + 1). The extra column holds what follows the row."""

    tokens: Tensor
    is_sequence_start: Tensor
    valid_mask: Tensor


def shuffle_into_batches(count: int, batch_size: int, generator: torch.Generator) -> Tensor:
    """range(count) in random order, as (step_count, batch_size). The first indices repeat to fill the last step."""
    order = torch.randperm(count, generator=generator, device=generator.device)
    padded_count = math.ceil(count / batch_size) * batch_size
    return order[torch.arange(padded_count, device=order.device) % count].view(-1, batch_size)


def compute_position_ids(is_sequence_start: Tensor) -> Tensor:
    """Each token's distance from the latest sequence start in its row."""
    columns = torch.arange(is_sequence_start.shape[1], device=is_sequence_start.device)
    return columns - torch.where(is_sequence_start, columns, 0).cummax(1).values


def split_into_windows(histories: Sequences, length: int) -> Sequences:
    """Histories of 1.5 times `length` or more become windows that overlap by half; shorter ones keep their end."""
    stride = length // 2
    window_counts = (histories.lengths - length).clamp(min=0) // stride + 1
    sequence_indices = torch.repeat_interleave(window_counts)
    first_windows = window_counts.cumsum(0) - window_counts
    window_indices = torch.arange(len(sequence_indices), device=first_windows.device) - first_windows[sequence_indices]
    ends = histories.ends[sequence_indices] - stride * window_indices
    return Sequences(histories.events, histories.starts[sequence_indices], ends).take_last(length)


def keep_first_occurrences(tokens: Tensor, is_selected: Tensor) -> Tensor:
    """Deselect each token whose item is also selected further left in its row."""
    sorted_items, columns = torch.where(is_selected, tokens, -1).sort(dim=1, stable=True)
    is_first = F.pad(sorted_items[:, 1:] != sorted_items[:, :-1], (1, 0), value=True)
    return is_selected & torch.zeros_like(is_selected).scatter(1, columns, is_first)


class TrainingBatchLoader:
    """One epoch's examples, in batches of one shape. `mask_token` is None for a causal model.

    The paper pads one window to each row. With `use_packing`, a shuffled stream of histories is cut into full rows.
    """

    def __init__(self, histories: Sequences, config: TrainingConfig, mask_token: int | None, use_packing: bool) -> None:
        self.config = config
        self.mask_token = mask_token
        self.use_packing = use_packing
        self.length = config.max_len
        self.batch_size = max(config.batch_size, get_world_size())
        if mask_token is None:  # the first item is never a target, so a window needs one more
            min_history_length = 2
            window_length = self.length + 1
            self.prediction_count = self.length
        else:
            min_history_length = 1
            window_length = self.length
            masked_count = round(config.mask_probability * self.length) if use_packing else config.max_masked_count
            self.prediction_count = min(max(1, masked_count), self.length)
        self.histories = histories[histories.lengths >= min_history_length]
        if not len(self.histories):
            raise InputError("too little to train on: each user's last two events are held out, and too few remain")
        if use_packing:
            self.row_count = math.ceil(int(self.histories.lengths.sum()) / self.length)
        else:
            self.histories = split_into_windows(self.histories, window_length)
            self.row_count = len(self.histories)
            # Spread the rows evenly over the steps, so that few of them repeat.
            self.batch_size = max(math.ceil(self.row_count / len(self)), get_world_size())

    def __len__(self) -> int:
        return math.ceil(self.row_count / self.batch_size)

    def iter_batches(self, generator: torch.Generator) -> Iterator[TrainingBatch]:
        rank, world_size = get_rank_and_world_size()
        row_indices = shuffle_into_batches(self.row_count, self.batch_size, generator)
        groups = row_indices.split(max(1, ROWS_PER_GROUP // self.batch_size))
        for rows in self._iter_packed_rows(groups, generator) if self.use_packing else self._iter_padded_rows(groups):
            if self.mask_token is None:
                inputs, targets, loss_mask = self._build_next_item_examples(rows)
            else:
                inputs, targets, loss_mask = self._build_cloze_examples(rows, self.mask_token, generator)
            step_masks = loss_mask.view(-1, self.batch_size * self.prediction_count).float()
            weights = (step_masks / step_masks.sum(1, keepdim=True).clamp(min=1)).view(loss_mask.shape)
            for start in range(0, len(targets), self.batch_size):
                shard = slice(start + rank, start + self.batch_size, world_size)
                yield TrainingBatch(inputs.select_rows(shard), targets[shard], weights[shard])

    def _iter_padded_rows(self, groups: Sequence[Tensor]) -> Iterator[TokenRows]:
        for row_indices in groups:
            tokens, valid_mask = self.histories[row_indices.flatten()].to_padded(self.length + 1)
            yield TokenRows(tokens, ~valid_mask, valid_mask)

    def _iter_packed_rows(self, groups: Sequence[Tensor], generator: torch.Generator) -> Iterator[TokenRows]:
        shuffled = self.histories[torch.randperm(len(self.histories), generator=generator, device=generator.device)]
        stream = shuffled.flatten()
        starts = shuffled.lengths.cumsum(0) - shuffled.lengths
        is_sequence_start = torch.zeros_like(stream, dtype=torch.bool).index_fill_(0, starts, True)
        for row_indices in groups:
            columns = torch.arange(self.length + 1, device=row_indices.device)
            flat_indices = (row_indices.reshape(-1, 1) * self.length + columns) % len(stream)
            valid_mask = torch.ones_like(flat_indices, dtype=torch.bool)
            yield TokenRows(stream[flat_indices].long(), is_sequence_start[flat_indices], valid_mask)

    def _build_next_item_examples(self, rows: TokenRows) -> tuple[Batch, Tensor, Tensor]:
        """SASRec: every item predicts the next one of its history. Returns inputs, targets and the loss mask."""
        inputs = Batch(rows.tokens[:, :-1], compute_position_ids(rows.is_sequence_start[:, :-1]), None)
        return inputs, rows.tokens[:, 1:], ~rows.is_sequence_start[:, 1:]

    def _build_cloze_examples(
        self, rows: TokenRows, mask_token: int, generator: torch.Generator
    ) -> tuple[Batch, Tensor, Tensor]:
        """BERT4Rec: mask some items and predict them. Returns inputs, targets and the loss mask."""

        def draw_uniform(like: Tensor) -> Tensor:
            return torch.rand(like.shape, generator=generator, device=like.device)

        config = self.config
        tokens = rows.tokens[:, :-1]
        is_last_item = F.pad(rows.is_sequence_start[:, 1:-1], (0, 1), value=True)
        is_always_masked = is_last_item & (draw_uniform(tokens) < config.last_item_mask_probability)
        mask_draws = torch.where(is_always_masked, -1, draw_uniform(tokens))  # the lowest draws are masked
        if self.use_packing:  # a full row uses every prediction position
            prediction_positions = mask_draws.topk(self.prediction_count, largest=False, sorted=False).indices
            loss_mask = torch.ones_like(prediction_positions, dtype=torch.bool)
        else:  # the authors mask from the left, never mask one item twice, and stop at max_masked_count
            is_masked = keep_first_occurrences(tokens, rows.valid_mask[:, :-1] & (mask_draws < config.mask_probability))
            prediction_positions = is_masked.argsort(dim=1, descending=True, stable=True)[:, : self.prediction_count]
            loss_mask = is_masked.gather(1, prediction_positions)

        targets = tokens.gather(1, prediction_positions)
        corruption_draws = draw_uniform(targets)
        random_items = torch.randint(mask_token, targets.shape, generator=generator, device=targets.device)
        input_tokens = torch.where(corruption_draws < config.random_token_probability, random_items, mask_token)
        is_corrupted = loss_mask & (corruption_draws < 1 - config.keep_token_probability)
        input_tokens = torch.where(is_corrupted, input_tokens, targets)
        position_ids = compute_position_ids(rows.is_sequence_start[:, :-1])
        inputs = Batch(tokens.scatter(1, prediction_positions, input_tokens), position_ids, prediction_positions)
        return inputs, targets, loss_mask
