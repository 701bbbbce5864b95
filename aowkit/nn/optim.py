"""The optimizer. It equals torch.optim's AdamW and Muon, whose steps take 3 and 11 times as long on a CPU."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from aowkit.nn.cuda_graphs import CudaGraphCache
from aowkit.nn.device import supports_bfloat16
from aowkit.nn.objectives import BatchType, Objective
from aowkit.nn.training_config import TrainingConfig

MAX_GRADIENT_NORM = 5.0  # the authors', for each tensor
ADAM_EPSILON = 1e-8
MUON_NAME_PATTERN = "blocks."  # Muon updates the matrices whose names contain this
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al. 2024
NEWTON_SCHULZ_STEPS = 5


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Push every singular value toward 1. `matrices` is (matrix_count, short side, long side)."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = nn.functional.normalize(matrices.flatten(1)).view(matrices.shape)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def transpose_to_wide(matrix: Tensor) -> Tensor:
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


class Optimizer:
    """AdamW. The fast profile updates the blocks' matrices with Muon instead."""

    def __init__(self, module: nn.Module, config: TrainingConfig) -> None:
        self.config = config
        self.parameters = dict(module.named_parameters())
        # One buffer holds every gradient, so that one call zeroes them, and one sums them over processes.
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.gradient_buffer = next(module.parameters()).new_zeros(sum(sizes))
        device = self.gradient_buffer.device
        if not config.is_fast:  # for clipping: the parameter that each element of the buffer belongs to
            self.parameter_indices = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int32)).to(device)
        self.learning_rate = self.gradient_buffer.new_zeros(())  # a tensor, which fused AdamW reads on the device
        self.loss_sum = self.gradient_buffer.new_zeros(())  # it stays on the device, so logging never synchronizes
        self.dtype = torch.bfloat16 if supports_bfloat16(device) and not config.float32 else torch.float32
        self.backward_graphs = CudaGraphCache()

        self.gradients: dict[str, Tensor] = {}
        self.state: dict[str, tuple[Tensor, Tensor, Tensor]] = {}  # first moment, second moment, step count
        self.adam_groups: dict[float, list[str]] = defaultdict(list)  # by weight decay
        self.muon_groups: dict[tuple[int, ...], list[str]] = defaultdict(list)  # by shape, to be stacked
        for (name, parameter), gradient in zip(self.parameters.items(), self.gradient_buffer.split(sizes), strict=True):
            parameter.grad = self.gradients[name] = gradient.view_as(parameter)
            self.state[name] = torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(())
            if config.is_fast and MUON_NAME_PATTERN in name and parameter.ndim == 2:
                self.muon_groups[tuple(sorted(parameter.shape))].append(name)
            else:
                is_bias_or_norm = parameter.ndim <= 1
                self.adam_groups[0 if is_bias_or_norm else config.weight_decay].append(name)

    def load_state(self, state: dict[str, tuple[Tensor, ...]]) -> None:
        for name, tensors in self.state.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)

    def accumulate_gradients(self, objective: Objective[BatchType], batch: BatchType) -> None:
        """objective.compute_loss(batch).backward(), in mixed precision and, on a GPU, as a CUDA graph."""
        device_type = self.gradient_buffer.device.type

        def run_backward(batch: BatchType) -> None:
            with torch.autocast(device_type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
                loss = objective.compute_loss(batch)
            loss.backward()
            self.loss_sum += loss.detach()

        if device_type == "cuda" and objective.model.replays:
            self.backward_graphs.call_function(run_backward, batch, objective.generator)
        else:
            run_backward(batch)

    def pop_loss_sum(self) -> float:
        """The sum of the steps' losses since the last call, over all processes."""
        if dist.is_initialized():
            dist.all_reduce(self.loss_sum)
        total = self.loss_sum.item()
        self.loss_sum.zero_()
        return total

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        if dist.is_initialized():
            dist.all_reduce(self.gradient_buffer)
        self.learning_rate.fill_(learning_rate)
        if not self.config.is_fast:
            norms = torch.stack(torch._foreach_norm(list(self.gradients.values())))  # public only after torch 2.11
            self.gradient_buffer *= (MAX_GRADIENT_NORM / norms).clamp(max=1).index_select(0, self.parameter_indices)
        for weight_decay, names in self.adam_groups.items():
            self._apply_adam(names, weight_decay)
        for names in self.muon_groups.values():
            self._apply_muon(names)
        self.gradient_buffer.zero_()

    def _apply_adam(self, names: list[str], weight_decay: float) -> None:
        first_moments, second_moments, step_counts = zip(*(self.state[name] for name in names), strict=True)
        adamw(
            params=[self.parameters[name] for name in names],
            grads=[self.gradients[name] for name in names],
            exp_avgs=list(first_moments),
            exp_avg_sqs=list(second_moments),
            max_exp_avg_sqs=[],
            state_steps=list(step_counts),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=self.learning_rate,
            weight_decay=weight_decay,
            eps=ADAM_EPSILON,
        )

    def _apply_muon(self, names: list[str]) -> None:
        momentum = self.config.betas[0]
        momenta = [transpose_to_wide(self.state[name][0].lerp_(self.gradients[name], 1 - momentum)) for name in names]
        updates = orthogonalize_matrices(torch.stack(momenta).to(self.dtype))
        scale = self.config.muon_update_rms * math.sqrt(updates.shape[2])
        decay_factor = 1 - self.learning_rate * self.config.weight_decay
        for name, update in zip(names, updates.float() * (self.learning_rate * scale), strict=True):
            transpose_to_wide(self.parameters[name]).mul_(decay_factor).sub_(update)
