"""What every model shares: its configuration, its input, and its base class."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit.nn import kernels
from aowkit.options import Options

MAX_SEQUENCE_LENGTH = 2048
FEED_FORWARD_MULTIPLE = 4  # of the hidden size
FAST_EMBEDDING_STD = 0.05


@dataclass(frozen=True)
class Config:
    """The architecture, from which a checkpoint rebuilds its model. The default sizes are the paper's."""

    model: str
    max_len: int  # maximum sequence length
    fast: bool  # the fast profile: pre-norm blocks without biases, small embeddings, and one head biased to recency
    width: int = 64  # hidden size
    blocks: int = 2  # number of layers
    heads: int = 2  # number of attention heads
    feed_forward_size: int = 256
    embedding_norm: bool = False  # the authors' BERT4Rec: a LayerNorm on the embeddings, and GELU's tanh form
    options: Options = field(default_factory=dict)  # the hyperparameters of a user's own model

    @property
    def gelu_approximation(self) -> str:
        return "tanh" if self.embedding_norm else "none"


class Batch(NamedTuple):
    """Rows of histories. Position 0 starts a history, and a row may hold several if the model `packs`.

    Padding follows a row's last history. It has position 0 throughout, so it needs no token of its own.
    """

    tokens: Tensor  # (batch_size, length)
    position_ids: Tensor  # (batch_size, length), or (1, length) if all rows share them
    prediction_positions: Tensor | None  # (batch_size, prediction_count); None predicts at every position

    def select_rows(self, rows: slice) -> Self:
        prediction_positions = None if self.prediction_positions is None else self.prediction_positions[rows]
        return type(self)(self.tokens[rows], self.position_ids[rows], prediction_positions)

    def at_slots(self, x: Tensor) -> Tensor:
        """Gather prediction_positions: from (batch_size, length, width) to (batch_size, prediction_count, width)."""
        if self.prediction_positions is None:
            return x
        batch_size, length, width = x.shape
        flat_indices = self.prediction_positions + length * torch.arange(batch_size, device=x.device)[:, None]
        return x.flatten(0, 1).index_select(0, flat_indices.flatten()).view(batch_size, -1, width)


class Recommender(nn.Module):
    """Encodes a history as a state, and scores item i as state . table[i] + item_bias[i].

    `table` is the item_embedding matrix, (item_count + 1, width). Its last row is the mask token's.
    """

    causal = True  # predicts at a history's last item; otherwise at a mask token after it
    packs = False  # supports sequence packing: the histories of one row do not affect each other
    replays = False  # supports CUDA graphs: `forward` never reads a tensor's values or Python's random numbers
    default_options: ClassVar[Options] = {}  # its own hyperparameters, whose values it reads from config.options

    def __init_subclass__(cls) -> None:
        if "logits" in vars(cls):
            raise TypeError(f"{cls.__name__}.logits would never be called; name it compute_logits")

    def __init__(self, config: Config, counts: Tensor) -> None:
        """`counts` has each item's number of training events."""
        super().__init__()
        self.config = config
        self.item_count = len(counts)
        self.mask_token = self.item_count
        self.dropout = 0.0  # the training objective sets both
        self.attention_dropout = 0.0
        self.embedding_std = FAST_EMBEDDING_STD if config.fast else 1.0
        self.table = nn.Parameter(torch.randn(self.item_count + 1, config.width) * self.embedding_std)
        # Initializing the bias to the log popularity saves the epochs that learning it would take.
        self.item_bias = nn.Parameter((counts.cpu() + 1.0).log() if config.fast else torch.zeros(self.item_count))

    @property
    def item_embedding(self) -> Tensor:
        """A view of `table` without the mask token: (item_count, width)."""
        return self.table[: self.item_count]

    @property
    def max_history_length(self) -> int:
        """How many of a history's latest items the model reads."""
        return self.config.max_len if self.causal else self.config.max_len - 1

    @property
    def has_custom_scoring(self) -> bool:
        """A subclass that overrides `compute_logits` cannot use the kernels that assume a dot product."""
        return type(self).compute_logits is not Recommender.compute_logits

    def forward(self, batch: Batch) -> Tensor:
        """Return the state at each prediction position: (batch_size, prediction_count, width)."""
        raise NotImplementedError

    def compute_logits(self, states: Tensor) -> Tensor:
        """From (state_count, width) to (state_count, item_count). Training and serving both use an override."""
        return kernels.score_all_items(states, self.item_embedding, self.item_bias)

    def score_items(self, states: Tensor, items: Tensor) -> Tensor:
        """compute_logits(states).gather(1, items), in float32."""
        if self.has_custom_scoring:
            return self.compute_logits(states).float().gather(1, items)
        return kernels.score_selected_items(states, self.table, self.item_bias, items)

    def build_inference_batch(self, tokens: Tensor, lengths: Tensor) -> Batch:
        """Predict the next item for each row of `tokens`, whose first `lengths` entries are a history."""
        if self.causal:  # it cannot attend to the padding after a history, so all rows share their position_ids
            position_ids = torch.arange(tokens.shape[1], device=tokens.device)[None]
            return Batch(tokens, position_ids, lengths[:, None] - 1)
        mask_positions = lengths[:, None]
        tokens = F.pad(tokens, (0, 1)).scatter(1, mask_positions, self.mask_token)
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        return Batch(tokens, torch.where(columns <= mask_positions, columns, 0), mask_positions)
