"""Running a script whose result is a checkpoint."""

import argparse
from collections.abc import Callable

import torch

from aowkit import console, files
from aowkit.nn import checkpoint_format
from aowkit.nn.device import initialize_device
from aowkit.nn.distributed import is_main_process, join_process_group
from aowkit.nn.resume import ResumeFile
from aowkit.nn.serving import Service

INPUT_FLAGS = ("data", "init", "oracle", "watermark", "victim", "other")  # --out must not overwrite their files


def run_job(args: argparse.Namespace, create_model: Callable[[torch.device, ResumeFile], Service]) -> None:
    """Call `create_model`, under torchrun if that started the process, and save its result as --out."""
    input_paths = [path for name in INPUT_FLAGS if (path := getattr(args, name, None))]
    files.check_output_path(args.out, *input_paths)
    resume = ResumeFile(args.out, vars(args), input_paths)
    device = initialize_device(args.device)
    with join_process_group(device):
        service = create_model(device, resume)
        if is_main_process():
            checkpoint_format.save_checkpoint(service, args.out)
            resume.path.unlink(missing_ok=True)
            console.log_message(f"wrote {args.out}")
