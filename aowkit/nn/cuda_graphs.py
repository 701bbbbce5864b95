"""CUDA graphs. A step of so small a model is hundreds of tiny kernels, which take longer to launch than to run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Inputs = TypeVar("Inputs")


class CudaGraphCache:
    """Captures a function once for each shape of its inputs, and from then on replays it in one call.

    The function must work in place, and its control flow must not depend on its tensors' values.
    """

    def __init__(self) -> None:
        self.graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Any]]] = {}

    def call_function(self, function: Callable[[Inputs], None], inputs: Inputs, generator: torch.Generator) -> None:
        """function(inputs), which may draw from `generator` as well as from torch's default one."""
        leaves = tree_leaves(inputs)
        signature = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if signature in self.graphs:
            graph, static_leaves = self.graphs[signature]
            for static_leaf, leaf in zip(static_leaves, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static_leaf.copy_(leaf)
            graph.replay()
            return

        function(inputs)  # a capture computes nothing, and needs torch's libraries to be loaded
        static_inputs = tree_map_only(Tensor, torch.clone, inputs)
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.16":  # later releases register it during the capture
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # torchrun's threads keep using the GPU
            function(static_inputs)
        self.graphs[signature] = graph, tree_leaves(static_inputs)
