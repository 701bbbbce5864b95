"""What only a GPU runs. On a machine that has one, the other files' scripts use it too."""

import pytest
import torch
from conftest import MODELS
from torch.testing import assert_close

import attacks
import checkpoints
import train
from aowkit.logs.dataset import Dataset
from aowkit.nn.device import CPU
from aowkit.nn.optim import Optimizer
from aowkit.nn.sequences import Sequences
from profiles import Recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


def move_batch(batch, device):
    if isinstance(batch, tuple):
        return batch._make(move_batch(part, device) for part in batch)
    return batch if batch is None else batch.to(device)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("profile", ["fast", "paper"])
def test_replayed_gradient_equals_cpu_gradient(run, model_name, profile):
    recipe = Recipe(profile, float32=True)
    dataset = Dataset.load(run / "data.npz")
    cpu, gpu = (
        train.create_objective(dataset, recipe, model=model_name, device=device).eval() for device in (CPU, GPU)
    )
    cpu_optimizer, gpu_optimizer = Optimizer(cpu, cpu.config), Optimizer(gpu, gpu.config)
    for batch in list(cpu.iter_batches())[:3]:
        cpu_optimizer.accumulate_gradients(cpu, batch)
        gpu_optimizer.accumulate_gradients(gpu, move_batch(batch, GPU))
    assert len(gpu_optimizer.backward_graphs.graphs) == 1
    assert (
        gpu_optimizer.gradient_buffer.cpu() - cpu_optimizer.gradient_buffer
    ).norm() < 1e-3 * cpu_optimizer.gradient_buffer.norm()


@pytest.mark.parametrize("job", ["sampled", "gro", "distill"])
@pytest.mark.parametrize("profile", ["fast", "paper"])
def test_replay_draws_same_dropout_and_negatives_as_eager_mode(run, job, profile, monkeypatch):
    def train_model(replays):
        monkeypatch.setattr("models.Transformer.replays", replays)
        settings = {
            "epochs": 2,
            "dropout": 0.3,
            "lr": 1e-3,
            "negatives": 50,
            "num_generated_sequences": 100,
            "generated_length": 20,
        }
        recipe = Recipe(profile, overrides=settings, float32=True, skip_unused=True)
        if job == "distill":
            return attacks.distill(oracle, recipe).model
        return train.train(Dataset.load(run / "data.npz"), recipe, init=oracle, gro=job == "gro", device=GPU).model

    oracle = checkpoints.load(run / "oracle.pt", GPU)
    launched, replayed = train_model(False).table, train_model(True).table
    assert (replayed - launched).abs().mean() < 1e-5  # one step moves a weight by up to the learning rate


def test_gpu_scores_equal_cpu_scores(run):
    histories = Sequences.from_dataset(Dataset.load(run / "data.npz"))
    cpu, gpu = (checkpoints.load(run / "oracle.pt", device).compute_scores(histories) for device in (CPU, GPU))
    assert_close(gpu.cpu(), cpu, atol=1e-3, rtol=0)
