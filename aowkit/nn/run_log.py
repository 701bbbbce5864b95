"""OUT.metrics.csv and OUT.settings.json. They stay out of the checkpoint, which may be shipped."""

import json
import platform
from dataclasses import asdict

import numpy as np
import torch

from aowkit import __version__, files, tables
from aowkit.nn.distributed import get_world_size
from aowkit.nn.objectives import Objective
from aowkit.nn.optim import Optimizer


def write_metrics(output_path: str, epoch_metrics: list[dict[str, float]]) -> None:
    rows = [
        {column: f"{value:.6g}" if isinstance(value, float) else value for column, value in row.items()}
        for row in epoch_metrics
    ]
    tables.write_table(f"{output_path}.metrics.csv", rows)


def write_settings(output_path: str, arguments: object, objective: Objective, optimizer: Optimizer) -> None:
    settings = {
        "arguments": arguments,
        "dataset": objective.service.dataset,
        "architecture": asdict(objective.model.config),
        "training": asdict(objective.config),
        "steps_per_epoch": objective.steps_per_epoch,
        "total_steps": objective.total_steps,
        "device": str(objective.service.device),
        "dtype": str(optimizer.dtype),
        "thread_count": torch.get_num_threads(),
        "process_count": get_world_size(),
        "versions": {
            "aow": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }
    files.write_text(f"{output_path}.settings.json", json.dumps(settings, indent=2, default=str) + "\n")
