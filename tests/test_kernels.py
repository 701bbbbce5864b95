"""Each fast path and loss equals its plain formula, gradients included."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import MODELS, create_random_model, create_random_service
from torch.testing import assert_close

from aowkit.nn import device, gro, kernels, objectives
from aowkit.nn.base import Batch
from aowkit.nn.batches import compute_position_ids
from aowkit.nn.optim import Optimizer, orthogonalize_matrices
from aowkit.nn.sequences import Sequences
from aowkit.nn.training_config import TrainingConfig


def create_leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same(fast, plain, inputs, tolerance=1e-4):
    assert_close(fast.float(), plain, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(plain)
    gradients = (torch.autograd.grad((y * upstream).sum(), inputs, retain_graph=True) for y in (fast, plain))
    for actual, other in zip(*gradients, strict=True):
        assert_close(actual.to_dense(), other.to_dense(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_cross_entropy_equals_torch(bfloat16, monkeypatch):
    monkeypatch.setattr(kernels, "LOGITS_PER_CHUNK", 1)
    inputs = states, table, bias = create_leaves((150, 8), (30, 8), 30)
    targets, weights = torch.randint(30, (150,)), torch.randn(150) / 20
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        fast = kernels.compute_cross_entropy(states, table, bias, targets, weights)
    plain = (F.cross_entropy(states @ table.T + bias, targets, reduction="none") * weights).sum()
    assert_same(fast, plain, inputs, 0.04 if bfloat16 else 1e-4)


def test_attention_equals_torch():
    inputs = query, key, value = create_leaves((3, 2, 4, 8), (3, 2, 6, 8), (3, 2, 6, 8))
    bias = torch.randn(3, 2, 4, 6)
    assert_same(
        kernels.compute_attention(*inputs, bias, 0), F.scaled_dot_product_attention(query, key, value, bias), inputs
    )


def test_lookup_embeddings_equals_indexing():
    (table,), indices = create_leaves((100, 4)), torch.tensor([[3, 3], [99, 0]])
    assert_same(kernels.lookup_embeddings(table, indices), table[indices], [table])


@torch.no_grad()
def test_score_all_items_equals_linear():
    states, table, bias = create_leaves((7, 16), (9, 16), 9)
    assert_close(kernels.score_all_items(states, table, bias), F.linear(states, table, bias))


def test_claim_gpu_assigns_round_robin(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(device.tempfile, "tempdir", str(tmp_path))
    claims = [device.claim_gpu.__wrapped__() for _ in range(3)]
    assert [gpu for gpu, _ in claims] == [0, 1, 0]
    claims[1][1].close()
    assert device.claim_gpu.__wrapped__()[0] == 1


def test_initialize_device_falls_back_to_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "claim_gpu", lambda: (99, None))
    assert device.initialize_device() == device.CPU and "using the CPU" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--device cuda:99 cannot be used"):
        device.initialize_device("cuda:99")


def test_dropout_draws_independent_scaled_masks():
    (x,) = create_leaves((200, 500))
    first, second = kernels.apply_dropout(x, 0.25), kernels.apply_dropout(x, 0.25)
    assert_same(first, x * (first != 0) / 0.75, [x])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("fast", [False, True])
def test_packed_rows_equal_separate_histories(model_name, fast):
    model, tokens = create_random_model(model_name, fast), torch.randint(50, (1, 12))
    is_sequence_start = torch.isin(torch.arange(12), torch.tensor([0, 5, 6]))[None]
    positions = torch.tensor([[11, 2, 5, 7]])
    alone = [model(Batch(part, torch.arange(part.shape[1])[None], None)) for part in tokens.split([5, 1, 6], 1)]
    inputs = [model.table, model.position_embedding, *model.blocks.parameters()]
    assert_same(
        model(Batch(tokens, compute_position_ids(is_sequence_start), positions)),
        torch.cat(alone, 1)[:, positions[0]],
        inputs,
        2e-3,
    )


def test_sampled_softmax_equals_reweighted_softmax():
    service, (states,) = create_random_service(), create_leaves((9, 64))
    training = Sequences.from_lists([[item] * (2 + item**2 // 10) for item in range(50)])
    objective = objectives.NextItemObjective(
        service, training, [training], TrainingConfig(negative_count=25, max_len=12)
    )
    probabilities = objective.sampled_softmax.log_probabilities.exp()
    assert probabilities.sum() == pytest.approx(25) and probabilities.max() == 1
    offset = torch.rand(1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    drawn = torch.isin(
        torch.arange(50),
        torch.searchsorted(objective.sampled_softmax.cumulative_probabilities, offset + torch.arange(25)),
    )
    targets, weights, model = torch.arange(1, 50, 6), torch.rand(9), service.model
    assert drawn.sum() == 25 and 0 < drawn[targets].sum() < 9
    logits = model.compute_logits(states)
    logits = torch.where(F.one_hot(targets, 50).bool(), logits, torch.where(drawn, logits - probabilities.log(), -1e9))
    objective.generator.manual_seed(0)
    plain = (F.cross_entropy(logits, targets, reduction="none") * weights).sum()
    assert_same(
        objective.compute_cross_entropy(states, targets, weights), plain, [states, model.table, model.item_bias]
    )


@pytest.mark.parametrize("items", [50, 5000])
def test_score_lists_equals_gathered_logits(items):
    model, (states,) = create_random_model(items=items), create_leaves((6, 64))
    lists = torch.rand(6, items).topk(10).indices
    listed, negative_scores, negative_mask = objectives.score_lists(model, states, lists)
    full = model.compute_logits(states)
    negatives = (full[:, None, :] - negative_scores[:, :, None]).abs().argmin(2)
    assert_same(listed, full.gather(1, lists), [states, model.table, model.item_bias])
    assert_close(negative_scores, full.gather(1, negatives))
    assert torch.equal(negative_mask, (negatives[:, :, None] != lists[:, None, :]).all(2))


def test_ranking_loss_matches_worked_example():
    listed, negative_scores = torch.tensor([[3.0, 1.0, 1.2]]), torch.tensor([[0.0, 1.0, 9.0]])
    loss = objectives.compute_ranking_loss((listed, negative_scores, torch.tensor([[True, True, False]])))
    assert loss.item() == pytest.approx((0 + 0.7) / 2 + (0 + 0.5) / 2)


def test_gro_swap_loss_equals_matrix_form():
    target, student, negative_scores = create_leaves((5, 40), (5, 40), (5, 10))
    lists, negative_mask = target.topk(10).indices, torch.ones(5, 10, dtype=torch.bool)
    matrix = F.one_hot(lists, 40).float().requires_grad_()
    listed = (matrix @ student[:, :, None])[..., 0]
    by_matrix, gradients = torch.autograd.grad(
        objectives.compute_ranking_loss((listed, negative_scores, negative_mask)).sum(), [matrix, listed]
    )
    assert {-1, 0, 1} == set(gradients.sign().flatten().tolist())
    swapped = F.one_hot(by_matrix.argmax(2), 40)
    literal = F.relu((matrix.detach() - swapped) @ target[:, :, None]).mean((1, 2))
    expected = target.gather(1, gro.select_replacement_items(student, gradients))
    assert_same(gro.compute_swap_loss(target.gather(1, lists), expected), literal, [target])


def test_paper_optimizer_equals_clipped_adamw():
    model = create_random_model(fast=False)
    reference_model, optimizer = copy.deepcopy(model), Optimizer(model, TrainingConfig())
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in reference_model.parameters()]
    plain = torch.optim.AdamW(groups, lr=0.01)
    for _ in range(3):
        for actual, other in zip(model.parameters(), reference_model.parameters(), strict=True):
            other.grad = actual.grad.normal_().clone()
            torch.nn.utils.clip_grad_norm_(other, 5)
        optimizer.step(0.01)
        plain.step()
    assert_close(model.state_dict(), reference_model.state_dict())


def test_fast_optimizer_equals_torch_muon_on_block_matrices():
    model, settings = create_random_model(), TrainingConfig(is_fast=True, betas=(0.8, 0.98), float32=True)
    start, reference_model, optimizer = copy.deepcopy(model), copy.deepcopy(model), Optimizer(model, settings)
    actual, expected, before = (
        [p for p in each.blocks.parameters() if p.ndim == 2] for each in (model, reference_model, start)
    )
    plain = torch.optim.Muon(expected, 0.01, 0.01, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for own, other in zip(actual, expected, strict=True):
            other.grad = own.grad.normal_().clone()
        optimizer.step(0.01)
        plain.step()
    for own, other, first in zip(actual, expected, before, strict=True):  # torch's rounds to bfloat16
        assert (own - other).norm() < 0.05 * (other - first).norm()


def test_orthogonalize_matrices_equalizes_singular_values():
    (matrices,) = create_leaves((3, 16, 64))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    sizes = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    assert_close(sizes, torch.eye(16).expand(3, 16, 16), atol=0.35, rtol=0)
