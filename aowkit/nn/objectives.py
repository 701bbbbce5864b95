"""What the training loop optimizes. An objective has batches, a loss, and sets of sequences to validate on."""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit.console import InputError
from aowkit.nn import fast_profile, kernels
from aowkit.nn.base import Recommender
from aowkit.nn.batches import TrainingBatch, TrainingBatchLoader, shuffle_into_batches
from aowkit.nn.distributed import get_rank_and_world_size, get_world_size
from aowkit.nn.sampled_softmax import SampledSoftmax
from aowkit.nn.sequences import Sequences
from aowkit.nn.serving import Service
from aowkit.nn.training_config import TrainingConfig
from aowkit.nn.watermark_loss import WatermarkLoss

MARGIN = 0.5  # of the distillation's hinge losses
NEGATIVE_POOL_SIZE = 1024  # random items in a distillation step
# BERT4Rec needs a forward pass for each prefix, so the fast profile mostly reads only a prefix's last few items.
FAST_CROP_LENGTHS = (7, 7, 7, 15, 7, 7, 7, 31)

BatchType = TypeVar("BatchType")


class Objective(nn.Module, Generic[BatchType]):
    """A module, so that a resumable run saves all that it trains."""

    steps_per_epoch: int

    def __init__(self, service: Service, validation_sets: Sequence[Sequences], config: TrainingConfig) -> None:
        """Each validation sequence ends with the item to predict."""
        super().__init__()
        self.service = service
        self.config = config
        self.model: Recommender = service.model
        self.model.dropout = config.dropout
        self.model.attention_dropout = config.attention_dropout
        self.generator = torch.Generator(service.device)  # the same in every process, unlike dropout's
        if not all(map(len, validation_sets)):
            raise InputError("too little to train on: no user has three events, so none can be held out for validation")
        self.validation_sets = list(validation_sets)
        if config.is_fast:
            max_size = fast_profile.get_max_validation_size(len(service.items))
            self.validation_sets = [cases[:: math.ceil(len(cases) / max_size)] for cases in validation_sets]

    @property
    def total_steps(self) -> int:
        """With `config.steps`, the last epoch may be partial."""
        return self.config.steps or self.config.epochs * self.steps_per_epoch

    def iter_batches(self) -> Iterator[BatchType]:
        """One epoch's batches."""
        raise NotImplementedError

    def compute_loss(self, batch: BatchType) -> Tensor:
        """This process's part of the step's loss."""
        raise NotImplementedError


class NextItemObjective(Objective[TrainingBatch]):
    """The ordinary recommendation task: cross-entropy on the next, or the masked, item."""

    def __init__(
        self, service: Service, training: Sequences, validation_sets: Sequence[Sequences], config: TrainingConfig
    ) -> None:
        super().__init__(service, validation_sets, config)
        mask_token = None if self.model.causal else self.model.mask_token
        use_packing = config.is_fast and self.model.packs
        self.loader = TrainingBatchLoader(training.to(service.device), config, mask_token, use_packing)
        self.steps_per_epoch = len(self.loader)
        self.watermark_loss: WatermarkLoss | None = None
        self.sampled_softmax = None
        if 0 < config.negative_count < self.model.item_count and not self.model.has_custom_scoring:
            counts = training.count_items(self.model.item_count)
            self.sampled_softmax = SampledSoftmax(counts, config.negative_count, self.generator)

    def iter_batches(self) -> Iterator[TrainingBatch]:
        return self.loader.iter_batches(self.generator)

    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        states = self.model(batch.inputs).flatten(0, 1)  # (batch_size * prediction_count, width)
        loss = self.compute_cross_entropy(states, batch.targets.flatten(), batch.weights.flatten())
        return loss + self.watermark_loss() if self.watermark_loss else loss

    def compute_cross_entropy(self, states: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        model = self.model
        if states.is_cpu and not self.loader.use_packing:  # padded rows leave most prediction positions unused
            is_used = weights != 0
            states, targets, weights = states[is_used], targets[is_used], weights[is_used]
        if model.has_custom_scoring:
            return (F.cross_entropy(model.compute_logits(states).float(), targets, reduction="none") * weights).sum()
        if self.sampled_softmax:
            return self.sampled_softmax(states, model.table, model.item_bias, targets, weights)
        return kernels.compute_cross_entropy(states, model.item_embedding, model.item_bias, targets, weights)


class ListScores(NamedTuple):
    """A student's scores for a victim's lists. Each tensor is (list_count, k)."""

    listed_scores: Tensor  # in the victim's order
    negative_scores: Tensor  # of one random item for each listed one
    negative_mask: Tensor  # False where that random item is itself on the list


def compute_ranking_loss(scores: ListScores) -> Tensor:
    """The distillation loss (Yue et al. 2021) of each list: an item should beat the next one, and its negative."""
    listed_scores, negative_scores, negative_mask = scores
    order_loss = F.relu(MARGIN + listed_scores[:, 1:] - listed_scores[:, :-1]).mean(1)
    negative_losses = torch.where(negative_mask, F.relu(MARGIN + negative_scores - listed_scores), 0)
    return order_loss + negative_losses.sum(1) / negative_mask.sum(1).clamp(min=1)


def score_lists(model: Recommender, states: Tensor, lists: Tensor) -> ListScores:
    """Only the listed items and a pool of random ones are scored."""
    device = lists.device
    pool = torch.randperm(model.item_count, device=device)[:NEGATIVE_POOL_SIZE]
    if model.has_custom_scoring:
        pool_scores = model.compute_logits(states)[:, pool]
    else:
        pool_embedding = kernels.lookup_embeddings(model.table, pool)
        pool_scores = F.linear(states, pool_embedding, model.item_bias.index_select(0, pool))
    negative_columns = torch.randint(len(pool), lists.shape, device=device)

    column_by_item = torch.full((model.item_count,), len(pool), device=device)  # an extra column for all other items
    column_by_item[pool] = torch.arange(len(pool), device=device)
    is_unlisted = lists.new_ones(len(lists), len(pool) + 1, dtype=torch.bool).scatter_(1, column_by_item[lists], False)
    return ListScores(
        model.score_items(states, lists),
        pool_scores.gather(1, negative_columns).float(),
        is_unlisted.gather(1, negative_columns),
    )


class DistillationBatch(NamedTuple):
    prefix_indices: Tensor  # (batch_size,)
    crop_length: int


class DistillationObjective(Objective[DistillationBatch]):
    """Yue et al. 2021: reproduce the victim's list for each prefix. Each sequence's last prefix is held out."""

    def __init__(self, student: Service, sequences: Sequences, lists: Tensor, config: TrainingConfig) -> None:
        """`lists` has a row for each of `sequences.get_prefixes()`."""
        held_out_indices = sequences.lengths.cumsum(0) - 1
        tokens, _ = sequences.to_padded(int(sequences.lengths.max()) + 1)
        tokens.scatter_(1, sequences.lengths[:, None], lists[held_out_indices, :1].long())  # the victim's top item
        validation = Sequences.from_matrix(tokens).take_first(sequences.lengths + 1)
        super().__init__(student, [validation], config)

        self.prefixes = sequences.get_prefixes().to(student.device)
        self.lists = lists.to(student.device)
        is_training = torch.ones(len(lists), dtype=torch.bool).index_fill_(0, held_out_indices, False)
        self.training_indices = is_training.nonzero()[:, 0].to(student.device)
        if not len(self.training_indices):
            raise InputError("too little to distill from: every sequence has only the prefix that is held out")
        self.batch_size = max(config.batch_size, get_world_size())
        self.steps_per_epoch = math.ceil(len(self.training_indices) / self.batch_size)

    def iter_batches(self) -> Iterator[DistillationBatch]:
        rank, world_size = get_rank_and_world_size()
        max_length = self.model.max_history_length
        crop_lengths = FAST_CROP_LENGTHS if self.config.is_fast else (max_length,)
        batches = shuffle_into_batches(len(self.training_indices), self.batch_size, self.generator)
        for step, prefix_indices in enumerate(self.training_indices[batches[:, rank::world_size]]):
            yield DistillationBatch(prefix_indices, min(crop_lengths[step % len(crop_lengths)], max_length))

    def compute_loss(self, batch: DistillationBatch) -> Tensor:
        prefixes = self.prefixes[batch.prefix_indices].take_last(batch.crop_length)
        tokens, _ = prefixes.to_padded(batch.crop_length)
        states = self.model(self.model.build_inference_batch(tokens, prefixes.lengths))[:, 0]
        scores = score_lists(self.model, states, self.lists[batch.prefix_indices].long())
        return compute_ranking_loss(scores).sum() / self.batch_size
