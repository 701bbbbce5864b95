"""A model, a scheme and an attack, added without editing the repository. docs/extending.md explains each.

make robustness PLUGINS=examples/plugin.py MODEL=cosine-gru MARKS="paper neighbors" ATTACKS="distill quantize"
"""

import random
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit.custom_schemes import CustomScheme
from aowkit.nn.base import Batch, Config, Recommender
from aowkit.nn.serving import Service
from aowkit.options import Options
from aowkit.probes import Draws
from aowkit.schemes import register_scheme
from models import register_model
from thief import attack


@register_model("cosine-gru")
class CosineGRU(Recommender):
    """A recurrent encoder that scores items by cosine similarity."""

    default_options: ClassVar[Options] = {"temperature": 0.1}

    def __init__(self, config: Config, counts: Tensor) -> None:
        super().__init__(config, counts)
        self.temperature = float(config.options["temperature"])
        self.gru = nn.GRU(config.width, config.width, batch_first=True)

    def forward(self, batch: Batch) -> Tensor:
        x = F.dropout(self.table[batch.tokens], self.dropout, self.training)  # (batch_size, length, width)
        states, _ = self.gru(x)
        return batch.at_slots(states)

    def compute_logits(self, states: Tensor) -> Tensor:
        return F.normalize(states) @ F.normalize(self.item_embedding).T / self.temperature + self.item_bias


@register_scheme("neighbors")
@dataclass
class NeighborScheme(CustomScheme):
    """Each next item is close to the last one in the oracle's embedding, but is one that the oracle scores low."""

    length: int = 6
    neighbor_count: int = 200
    margin: float = 1.0

    def generate_sequences(self, oracle: Service, draws: Draws) -> list[list[str]]:
        directions = F.normalize(oracle.model.item_embedding.detach())
        sequence = [oracle.items[int(oracle.counts.argmin())]]
        while len(sequence) < self.length:
            similarities = directions @ directions[oracle.item_index[sequence[-1]]]
            neighbors = similarities.topk(min(self.neighbor_count, len(oracle.items))).indices
            (scores,) = oracle.compute_scores(oracle.encode_histories([sequence]))
            low_scoring = neighbors[scores[neighbors].argsort()[: len(neighbors) // 2]]
            candidates = [oracle.items[index] for index in low_scoring.tolist() if oracle.items[index] not in sequence]
            sequence.append(draws.choose(sequence, candidates))
        return [sequence]

    def get_probe_steps(self) -> range:
        return range(2, self.length)  # a service gives a history of one item its popular list

    def insert_copies(
        self, histories: list[list[int]], copies: list[list[int]], generator: random.Random
    ) -> list[list[int]]:
        for copy in copies:
            history = generator.choice(histories)
            position = generator.randint(0, len(history))
            history[position:position] = copy
        return histories

    def compute_loss(self, model: Recommender, logits: Tensor, targets: Tensor) -> Tensor:
        """Each target should outscore every other item by the margin."""
        target_logits = logits.gather(1, targets[:, None])[:, 0]
        best_other_logits = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
        return 0.1 * F.relu(self.margin + best_other_logits - target_logits).mean()


@attack("levels")
def quantize(victim: Service, levels: float = 8) -> Service:
    """Round the item embedding to this many levels."""
    embedding = victim.model.item_embedding
    step_size = (embedding.max() - embedding.min()) / (levels - 1)
    embedding.copy_((embedding / step_size).round() * step_size)
    return victim
