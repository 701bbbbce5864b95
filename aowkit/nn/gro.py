"""The baseline of section 4.2: GRO (Zhang et al., WSDM 2024).

The model trains beside a student that distills it, and perturbs its lists to raise that student's loss.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from aowkit.nn.batches import TrainingBatch
from aowkit.nn.distributed import get_world_size
from aowkit.nn.objectives import ListScores, NextItemObjective, compute_ranking_loss, score_lists
from aowkit.nn.sequences import Sequences
from aowkit.nn.serving import Service
from aowkit.nn.training_config import LIST_LENGTH, TrainingConfig

FAST_PREDICTION_COUNT = 64  # the fast profile estimates both extra losses from this many of a step's predictions
FIRST_ITEM = 0


def compute_swap_loss(listed_scores: Tensor, replacement_scores: Tensor) -> Tensor:
    """For each list, how far the item now at each rank outscores the one that GRO would put there."""
    return F.relu(listed_scores - replacement_scores).mean(1)


def compute_score_gradients(scores: ListScores) -> Tensor:
    """The gradient of the student's loss with respect to its listed scores."""
    listed_scores = scores.listed_scores.detach().requires_grad_()  # a separate graph, since grad frees it
    loss = compute_ranking_loss(ListScores(listed_scores, scores.negative_scores.detach(), scores.negative_mask))
    return torch.autograd.grad(loss.sum(), listed_scores)[0]


def select_replacement_items(student_logits: Tensor, gradients: Tensor) -> Tensor:
    """For each rank of each list, the item that would raise the student's loss most: (list_count, k).

    GRO writes a list as a one-hot matrix with a row for each rank, and takes the argmax of each row of the loss's
    gradient with respect to that matrix. That gradient is the outer product of `gradients` and `student_logits`. So the
    argmax is the student's best item where `gradients` is positive, and its worst where negative. Most entries are 0,
    and there the authors' argmax returns the first item.
    """
    best_items = student_logits.argmax(1, keepdim=True)
    worst_items = student_logits.argmin(1, keepdim=True)
    return torch.where(gradients > 0, best_items, torch.where(gradients < 0, worst_items, FIRST_ITEM))


class GROObjective(NextItemObjective):
    def __init__(
        self, service: Service, training: Sequences, validation_sets: Sequence[Sequences], config: TrainingConfig
    ) -> None:
        super().__init__(service, training, validation_sets, config)
        self.student = type(self.model)(self.model.config, torch.zeros_like(service.counts)).to(service.device)
        self.student.dropout = config.dropout
        self.student.attention_dropout = config.attention_dropout

    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        states = self.model(batch.inputs).flatten(0, 1)
        weights = batch.weights.flatten()
        task_loss = self.compute_cross_entropy(states, batch.targets.flatten(), weights)

        row_count = len(batch.weights)
        if self.config.is_fast:  # the rows are in random order, so the first ones are a sample
            row_count = max(1, FAST_PREDICTION_COUNT // self.loader.prediction_count)
        student_states = self.student(batch.inputs.select_rows(slice(row_count))).flatten(0, 1)
        states = states[: len(student_states)]
        weights = weights[: len(student_states)]
        with torch.no_grad():
            lists = self.model.compute_logits(states).float().topk(min(LIST_LENGTH, self.model.item_count)).indices
            student_logits = self.student.compute_logits(student_states).float()
        student_scores = score_lists(self.student, student_states, lists)
        student_loss = compute_ranking_loss(student_scores)

        replacements = select_replacement_items(student_logits, compute_score_gradients(student_scores))
        scores = self.model.score_items(states, torch.cat([lists, replacements], 1))
        swap_loss = compute_swap_loss(*scores.chunk(2, 1))
        weighted_loss = ((student_loss + self.config.gro_lambda * swap_loss) * weights).sum()
        total_weight = weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        return task_loss + weighted_loss / total_weight / get_world_size()
