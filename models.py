"""BERT4Rec and SASRec (section 4.2). Their base class, Recommender, holds the item embedding and scores the items.

python models.py recommend --model model.pt --queries queries.jsonl > lists.jsonl
python models.py export --model model.pt --out model.pt2
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aowkit import console, plugins
from aowkit.console import InputError
from aowkit.nn.base import FEED_FORWARD_MULTIPLE, Batch, Config, Recommender
from aowkit.nn.kernels import MASKED_LOGIT, apply_dropout, compute_attention, get_compute_dtype, lookup_embeddings
from aowkit.options import Options, resolve_options

WEIGHT_STD = 0.02
RECENCY_SLOPE = 0.15  # in the fast profile, the first head's logits fall by this per position, as in ALiBi
MAX_EXACT_BFLOAT16 = 256  # bfloat16 represents every integer up to 256 exactly


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.trunc_normal_(self.weight, std=WEIGHT_STD, a=-2 * WEIGHT_STD, b=2 * WEIGHT_STD)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Block(nn.Module):
    """Self-attention, then a feed-forward layer."""

    def __init__(self, config: Config, identity_init_scale: float) -> None:
        super().__init__()
        self.config = config
        width = config.width
        has_bias = not config.fast
        self.query = Linear(width, width, has_bias)
        self.key = Linear(width, width, has_bias)
        self.value = Linear(width, width, has_bias)
        self.output_projection = Linear(width, width, has_bias)
        self.feed_forward_in = Linear(width, config.feed_forward_size, has_bias)
        self.feed_forward_out = Linear(config.feed_forward_size, width, has_bias)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward_norm = nn.LayerNorm(width)
        if config.fast:  # attention starts by copying the attended items, which otherwise takes epochs to learn
            self.value.weight.data += identity_init_scale * torch.eye(width)
            self.output_projection.weight.data += identity_init_scale * torch.eye(width)

    def forward(
        self, x: Tensor, batch: Batch, attention_mask: Tensor, dropout: float, attention_dropout: float
    ) -> Tensor:
        """From (batch_size, length, width) to (batch_size, prediction_count, width)."""
        if self.config.fast:  # pre-norm
            attention = self.apply_attention(self.attention_norm(x), batch, attention_mask, attention_dropout)
            x = batch.at_slots(x) + apply_dropout(attention, dropout)
            return x + apply_dropout(self.apply_feed_forward(self.feed_forward_norm(x)), dropout)
        attention = self.apply_attention(x, batch, attention_mask, attention_dropout)
        x = self.attention_norm(batch.at_slots(x) + apply_dropout(attention, dropout))
        return self.feed_forward_norm(x + apply_dropout(self.apply_feed_forward(x), dropout))

    def apply_attention(self, x: Tensor, batch: Batch, attention_mask: Tensor, dropout: float) -> Tensor:
        """Compute keys and values at all positions, and queries at the prediction positions."""

        def split_heads(y: Tensor) -> Tensor:
            return y.unflatten(2, (self.config.heads, -1)).transpose(1, 2)  # (batch_size, heads, length, head_size)

        x = x.to(attention_mask.dtype)
        query, key, value = map(split_heads, (self.query(batch.at_slots(x)), self.key(x), self.value(x)))
        attention = compute_attention(query, key, value, attention_mask, dropout)
        return self.output_projection(attention.transpose(1, 2).flatten(2))

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        return self.feed_forward_out(F.gelu(self.feed_forward_in(x), approximate=self.config.gelu_approximation))


class Transformer(Recommender):
    """All that BERT4Rec and SASRec have in common."""

    packs = True
    replays = True
    identity_init_scale = 0.3

    def __init__(self, config: Config, counts: Tensor) -> None:
        super().__init__(config, counts)
        self.position_embedding = nn.Parameter(torch.randn(config.max_len, config.width) * self.embedding_std)
        self.embedding_norm = nn.LayerNorm(config.width) if config.embedding_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, self.identity_init_scale) for _ in range(config.blocks))
        self.head = nn.Sequential()
        if config.fast:  # pre-norm blocks leave the residual stream unnormalized
            self.head.add_module("norm", nn.LayerNorm(config.width))

    def forward(self, batch: Batch) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        attention_dropout = self.attention_dropout if self.training else 0.0
        x = lookup_embeddings(self.table, batch.tokens) + F.embedding(batch.position_ids, self.position_embedding)
        x = apply_dropout(self.embedding_norm(x).to(get_compute_dtype(x)), dropout)  # (batch_size, length, width)

        *lower_blocks, last_block = self.blocks
        all_positions = batch._replace(prediction_positions=None)
        attention_mask = self.build_attention_mask(all_positions, x.dtype)
        for block in lower_blocks:
            x = block(x, all_positions, attention_mask, dropout, attention_dropout)
        if batch.prediction_positions is not None:  # the last block computes only those
            attention_mask = self.build_attention_mask(batch, x.dtype)
        return self.head(last_block(x, batch, attention_mask, dropout, attention_dropout))

    def build_attention_mask(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """The additive mask, (batch_size, heads, prediction_count, length). It hides the row's other histories.

        That also masks the padding, because each padding token counts as a history of its own.
        """
        length = batch.tokens.shape[1]
        columns = torch.arange(length, device=batch.tokens.device)
        distances = columns[:, None] - columns  # positive where the key precedes the query
        causal_mask = torch.where(distances < 0, MASKED_LOGIT, 0.0)
        head_masks = [causal_mask if self.causal else torch.zeros_like(causal_mask)] * self.config.heads
        if self.config.fast:  # cloze training relies on later items, which inference lacks, so one head is causal
            head_masks[0] = causal_mask - RECENCY_SLOPE * distances.clamp(min=0)
        position_mask = torch.stack(head_masks).to(dtype)  # (heads, length, length)

        id_dtype = dtype if length <= MAX_EXACT_BFLOAT16 else torch.float32
        key_sequence_ids = (batch.position_ids == 0).cumsum(1).to(id_dtype)
        query_sequence_ids = key_sequence_ids
        if batch.prediction_positions is not None:
            query_sequence_ids = key_sequence_ids.expand(batch.tokens.shape).gather(1, batch.prediction_positions)
            position_mask = position_mask.transpose(0, 1)[batch.prediction_positions].transpose(1, 2)
        id_differences = query_sequence_ids[:, None, :, None] - key_sequence_ids[:, None, None, :]
        return torch.add(position_mask, id_differences.abs_().to(dtype), alpha=MASKED_LOGIT)


class SASRec(Transformer):
    """Kang and McAuley 2018: each item attends only to earlier ones, and predicts the next."""


class BERT4Rec(Transformer):
    """Sun et al. 2019: each item attends to the whole history, and a mask token stands for the item to predict."""

    causal = False
    identity_init_scale = 1.0  # the mask token carries no information, so it needs more from the other items

    def __init__(self, config: Config, counts: Tensor) -> None:
        super().__init__(config, counts)
        if not config.fast:
            self.head.extend([Linear(config.width, config.width), nn.GELU(config.gelu_approximation)])


MODELS: dict[str, type[Recommender]] = {"bert4rec": BERT4Rec, "sasrec": SASRec}


def register_model(name: str) -> Callable[[type[Recommender]], type[Recommender]]:
    """A class decorator, for a plugin."""

    def register_class(model_class: type[Recommender]) -> type[Recommender]:
        plugins.add_to_registry(MODELS, name, model_class)
        return model_class

    return register_class


def get_model_class(model: str) -> type[Recommender]:
    if model not in MODELS:
        raise InputError(f"model={model!r} is not one of {', '.join(MODELS)}")
    return MODELS[model]


def build_model(
    model: str,
    counts: Tensor,
    max_len: int,
    fast: bool,
    width: int = Config.width,
    blocks: int = Config.blocks,
    heads: int = Config.heads,
    options: Options | None = None,
) -> Recommender:
    """An untrained model, for items with these `counts` of training events."""
    if width % heads:
        raise InputError(f"invalid architecture: width={width} is not divisible by heads={heads}")
    has_embedding_norm = model == "bert4rec" and not fast
    model_class = get_model_class(model)
    options = resolve_options(model_class.default_options, options or {}, model)
    feed_forward_size = FEED_FORWARD_MULTIPLE * width
    config = Config(model, max_len, fast, width, blocks, heads, feed_forward_size, has_embedding_norm, options)
    return model_class(config, counts)


def main() -> None:
    from aowkit.nn import export  # training has no need of it

    export.main(MODELS)


if __name__ == "__main__":
    console.run_main(main)
