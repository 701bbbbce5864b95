"""What serving rules need of a service. It is a protocol so that they need not import serving.py."""

from typing import Protocol

import torch
from torch import Tensor

from aowkit.nn.base import Recommender
from aowkit.nn.sequences import Sequences


class Scorer(Protocol):
    @property
    def model(self) -> Recommender: ...

    @property
    def counts(self) -> Tensor: ...

    @property
    def device(self) -> torch.device: ...

    def compute_states(self, histories: Sequences) -> Tensor: ...

    def compute_scores(self, histories: Sequences) -> Tensor: ...
