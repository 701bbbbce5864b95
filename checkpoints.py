"""Save and load a model. aowkit/nn/checkpoint_format.py defines the file."""

from pathlib import Path

import torch

from aowkit.nn import checkpoint_format
from aowkit.nn.device import CPU
from aowkit.nn.serving import Service
from models import MODELS


def save(model: Service, path: str | Path) -> None:
    checkpoint_format.save_checkpoint(model, path)


def load(path: str | Path, device: torch.device = CPU) -> Service:
    return checkpoint_format.load_checkpoint(path, MODELS, device)
