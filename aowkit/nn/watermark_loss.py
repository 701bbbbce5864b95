"""A term of the training loss that is computed on a watermark's probes."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from aowkit.nn.base import Recommender
from aowkit.nn.distributed import get_world_size
from aowkit.nn.sequences import Sequences

LossFunction = Callable[[Recommender, Tensor, Tensor], Tensor | None]  # from the model, its logits and the targets


def create_weighted_loss(wdr: float) -> LossFunction:
    """Section 4.3's other form of the WDR: one copy of the watermark, whose loss has that weight."""
    return lambda model, logits, targets: wdr * F.cross_entropy(logits, targets)


class WatermarkLoss:
    def __init__(self, model: Recommender, probes: Sequences, loss_function: LossFunction) -> None:
        """Each of `probes` ends with its target."""
        probes = probes.to(model.table.device)
        histories = probes.drop_last_items().take_last(model.max_history_length)
        tokens, _ = histories.to_padded(int(histories.lengths.max()))
        self.model = model
        self.batch = model.build_inference_batch(tokens, histories.lengths)
        self.targets = probes.get_last_items()
        self.loss_function = loss_function

    def __call__(self) -> Tensor | float:
        """This process's part of the term."""
        logits = self.model.compute_logits(self.model(self.batch)[:, 0]).float()
        loss = self.loss_function(self.model, logits, self.targets)
        return 0.0 if loss is None else loss / get_world_size()
