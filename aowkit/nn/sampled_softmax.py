"""The fast profile's softmax for a large catalog: over each target and a sample of the other items."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit.nn import kernels

POPULARITY_EXPONENT = 0.75  # negatives are sampled by popularity to this power, as in word2vec


def compute_inclusion_probabilities(counts: Tensor, sample_size: int) -> Tensor:
    """Each item's probability of being among `sample_size` distinct negatives. It is 1 for the most popular."""
    weights = (counts.double() + 1) ** POPULARITY_EXPONENT
    tail_sums = weights.sort(descending=True).values.flip(0).cumsum(0).flip(0)
    # If the first `certain_count` items are always included, the others share the remaining draws at this scale.
    certain_counts = torch.arange(sample_size)
    scales = (sample_size - certain_counts) / tail_sums[:sample_size]
    return (weights * scales.max()).clamp(max=1)


class SampledSoftmax(nn.Module):
    def __init__(self, counts: Tensor, negative_count: int, generator: torch.Generator) -> None:
        super().__init__()
        self.negative_count = negative_count
        self.generator = generator
        probabilities = compute_inclusion_probabilities(counts, negative_count).to(generator.device)
        self.log_probabilities = nn.Buffer(probabilities.log().float(), persistent=False)
        self.cumulative_probabilities = nn.Buffer(probabilities.cumsum(0)[:-1], persistent=False)

    def forward(
        self, states: Tensor, item_embedding: Tensor, item_bias: Tensor, targets: Tensor, weights: Tensor
    ) -> Tensor:
        # Systematic sampling gives distinct, sorted negatives, each with its inclusion probability.
        offset = torch.rand(1, generator=self.generator, device=self.generator.device, dtype=torch.float64)
        points = offset.to(states.device) + torch.arange(self.negative_count, device=states.device)
        negatives = torch.searchsorted(self.cumulative_probabilities, points)

        items = torch.cat([targets, negatives])
        sizes = [len(targets), self.negative_count]
        target_embedding, negative_embedding = kernels.lookup_embeddings(item_embedding, items).split(sizes)
        target_bias, negative_bias = item_bias.index_select(0, items).split(sizes)
        negative_bias = negative_bias - self.log_probabilities[negatives]  # keeps the denominator unbiased

        # A target takes its own column if it was sampled, and otherwise an extra column at the end.
        target_columns = torch.searchsorted(negatives[:-1], targets)
        target_columns = torch.where(negatives[target_columns] == targets, target_columns, self.negative_count)
        negative_embedding = F.pad(negative_embedding, (0, 0, 0, 1))
        negative_bias = F.pad(negative_bias, (0, 1), value=kernels.MASKED_LOGIT)
        target_logits = (states * target_embedding).sum(1) + target_bias
        return kernels.compute_cross_entropy(
            states, negative_embedding, negative_bias, target_columns, weights, target_logits
        )
