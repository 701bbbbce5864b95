"""Faster forms of plain torch formulas. tests/test_kernels.py checks each against its formula."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MASKED_LOGIT = -1e4  # the softmax maps it to exactly 0
LOGITS_PER_CHUNK = 2**19  # small enough to stay in a CPU's cache
CPU_ROW_MULTIPLE = 32  # a CPU multiplies matrices fastest at multiples of this many rows
MIN_ROW_BLOCKS = 4
CPU_COLUMN_PADDING = 2  # each device multiplies fastest at multiples of its number of columns
GPU_COLUMN_PADDING = 8
MIN_DROPOUT_POOL_SIZE = 2**20


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def score_all_items(states: Tensor, item_embedding: Tensor, item_bias: Tensor) -> Tensor:
    """F.linear. Float32 inference on a CPU calls oneDNN, because on AMD, MKL ranks Beauty 1.3 times slower."""
    is_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    is_cpu_float32 = states.is_cpu and get_compute_dtype(states) == torch.float32
    if is_inference and is_cpu_float32 and states.numel() and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(states, item_embedding, item_bias, "none", [], "")
    return F.linear(states, item_embedding, item_bias)


def lookup_embeddings(embedding: Tensor, indices: Tensor) -> Tensor:
    """embedding[indices]. On a CPU, the gradient is sparse."""
    return F.embedding(indices, embedding, sparse=embedding.is_cpu)


def score_selected_items(states: Tensor, item_embedding: Tensor, item_bias: Tensor, items: Tensor) -> Tensor:
    """(states @ item_embedding.T + item_bias).gather(1, items), in float32."""
    with torch.autocast(states.device.type, enabled=False):
        if not states.is_cpu:  # a GPU scores every item faster than it accumulates the gradients of repeated rows
            return F.linear(states.float(), item_embedding[: len(item_bias)], item_bias).gather(1, items)
        selected_bias = item_bias.index_select(0, items.flatten()).view_as(items)
        return (states.float()[:, None] @ lookup_embeddings(item_embedding, items).mT)[:, 0] + selected_bias


@functools.cache
def _create_dropout_pool(probability: float, size: int, dtype: torch.dtype) -> Tensor:
    is_kept = torch.rand(size, generator=torch.Generator().manual_seed(size)) >= probability
    return torch.where(is_kept, 1 / (1 - probability), 0).to(dtype)


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """F.dropout. On a CPU each mask is a random slice of one long mask, which is 17 times faster than drawing it."""
    if probability == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, probability)
    size = x.numel()
    pool = _create_dropout_pool(probability, max(MIN_DROPOUT_POOL_SIZE, 2 ** (size.bit_length() + 1)), x.dtype)
    offset = int(torch.randint(len(pool) - size, ()))
    return x * pool[offset : offset + size].view(x.shape)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, dropout: float) -> Tensor:
    """Scaled dot-product attention. On a CPU, torch's makes a step of the paper profile 1.36 times slower."""
    if not query.is_cpu or torch.compiler.is_exporting():
        return F.scaled_dot_product_attention(query, key, value, attention_mask.to(query.dtype), dropout)
    batch_size, _, _, head_size = query.shape
    attention_mask = attention_mask.expand(batch_size, -1, -1, -1).flatten(0, 1)
    logits = torch.baddbmm(attention_mask, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=head_size**-0.5)
    probabilities = apply_dropout(logits.softmax(-1), dropout)  # (batch_size * heads, queries, keys)
    return torch.bmm(probabilities, value.flatten(0, 1)).view(query.shape)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        item_embedding: Tensor,
        item_bias: Tensor,
        targets: Tensor,
        weights: Tensor,
        target_logits: Tensor | None,
    ) -> Tensor:
        dtype = get_compute_dtype(states)
        item_count, width = item_embedding.shape
        # Append the bias to the embedding and ones to the states, so that each matmul includes the bias.
        padding = CPU_COLUMN_PADDING if states.is_cpu else GPU_COLUMN_PADDING
        states = F.pad(states.to(dtype), (0, padding), value=1)
        output_weights = F.pad(torch.cat([item_embedding, item_bias[:, None]], 1).to(dtype), (0, padding - 1))
        weighted_states = states * weights[:, None].to(dtype)
        transposed_embedding = item_embedding.to(dtype).T

        state_gradients = weights.new_empty(len(states), width)
        output_gradients = weights.new_zeros(output_weights.T.shape)
        target_probabilities = torch.empty_like(weights)
        block_count = max(MIN_ROW_BLOCKS, LOGITS_PER_CHUNK // item_count // CPU_ROW_MULTIPLE)
        chunk_size = CPU_ROW_MULTIPLE * block_count if states.is_cpu else len(states)
        for start in range(0, len(states), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = F.linear(states[chunk], output_weights)  # (chunk_size, item_count)
            target_indices = torch.arange(len(logits), device=logits.device), targets[chunk]
            if target_logits is not None:
                logits[target_indices] = target_logits[chunk].to(dtype)
            logit_gradients = logits.softmax(-1, dtype=dtype)
            probabilities = logit_gradients[target_indices]
            target_probabilities[chunk] = probabilities
            if target_logits is None:
                logit_gradients[target_indices] = probabilities - 1
            else:  # that gradient goes to target_logits
                logit_gradients[target_indices] = torch.zeros_like(probabilities)
            state_gradients[chunk] = F.linear(logit_gradients, transposed_embedding)
            output_gradients += F.linear(weighted_states[chunk].T, logit_gradients.T)

        target_gradients = None if target_logits is None else (target_probabilities - 1) * weights
        embedding_gradients = output_gradients[:width].T
        bias_gradients = output_gradients[width]
        ctx.save_for_backward(state_gradients * weights[:, None], embedding_gradients, bias_gradients, target_gradients)
        return -(target_probabilities.clamp(min=torch.finfo(torch.float32).tiny).log() * weights).sum()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else loss_gradient * saved for saved in ctx.saved_tensors)
        state_gradients, embedding_gradients, bias_gradients, target_gradients = gradients
        return state_gradients, embedding_gradients, bias_gradients, None, None, target_gradients


def compute_cross_entropy(
    states: Tensor,
    item_embedding: Tensor,
    item_bias: Tensor,
    targets: Tensor,
    weights: Tensor,
    target_logits: Tensor | None = None,
) -> Tensor:
    """The weighted sum of cross-entropies of states @ item_embedding.T + item_bias.

    The gradient is computed chunk by chunk in the same pass, so the logits are never stored.
    `target_logits` replaces the logits at `targets`.
    """
    return _ChunkedCrossEntropy.apply(states, item_embedding, item_bias, targets, weights, target_logits)
