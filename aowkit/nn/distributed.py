"""Data parallelism under torchrun."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from aowkit.nn.sequences import Sequences


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Does nothing unless torchrun started this process."""
    if "LOCAL_RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def get_world_size() -> int:
    return get_rank_and_world_size()[1]


def is_main_process() -> bool:
    return get_rank_and_world_size()[0] == 0


def map_across_ranks(function: Callable[[Sequences], Tensor], sequences: Sequences) -> Tensor:
    """function(sequences), in an unspecified order. Each process computes a shard, and all receive the whole."""
    rank, world_size = get_rank_and_world_size()
    shards = [function(sequences[rank::world_size])] * world_size
    if world_size > 1:
        dist.all_gather_object(shards, shards[0])
    return torch.cat(shards)
