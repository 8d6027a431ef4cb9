"""Muon (Jordan et al. 2024) for convolutions that feed a normalization layer, with SGD for all other parameters."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cmo_bench.errors import UserError

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `matrices` [n, rows, columns] near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def is_kernel(parameter: Tensor) -> bool:
    """Whether Muon trains `parameter`. A 4-D gain, such as [C, 1, 1, 1], is a vector and is left to SGD."""
    return parameter.ndim == 4 and 1 < len(parameter) < parameter.numel()


def validate_kernels(model: nn.Module) -> None:
    """Refuse a zero-initialized kernel: Muon preserves its norm, so it could never train."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and is_kernel(parameter) and not parameter.any():
            raise UserError(f"Muon cannot train {name}, which is initialized to zero. Set optimizer.muon_lr=0.")


class Muon(torch.optim.SGD):
    """Rotate each convolution's weights by about `muon_lr` radians per step, along their orthogonalized momentum.

    BatchNorm cancels the scale of those weights, so their norm is held fixed instead of applying weight decay.
    `muon_lr` follows the schedule of `lr`. torch's own Muon takes only 2-D weights, one at a time.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], *, muon_lr: float, **sgd_options: Any) -> None:
        super().__init__(groups, **sgd_options)
        self._step_supports_amp_scaling = False  # so that a GradScaler unscales the gradients and skips overflows
        self.lr_ratio = muon_lr / sgd_options["lr"]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels_by_shape = collections.defaultdict(list)
            for parameter in group["params"]:
                if is_kernel(parameter) and parameter.grad is not None:
                    kernels_by_shape[parameter.shape].append(parameter)
            for kernels in kernels_by_shape.values():
                self._update_kernels(kernels, group)
        super().step()

    def _update_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        gradients = [kernel.grad for kernel in kernels if kernel.grad is not None]
        momenta = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        updates = torch._foreach_lerp(gradients, momenta, group["momentum"]) if group["nesterov"] else momenta
        weights = torch.stack(kernels).flatten(2)
        norms = weights.norm(dim=(1, 2), keepdim=True)
        directions = orthogonalize_matrices(torch.stack(updates).flatten(2)) / min(weights.shape[1:]) ** 0.5
        weights -= self.lr_ratio * group["lr"] * norms * directions
        weights *= norms / weights.norm(dim=(1, 2), keepdim=True)
        torch._foreach_copy_(kernels, list(weights.unflatten(2, kernels[0].shape[1:])))
        for kernel in kernels:
            kernel.grad = None  # so that SGD skips it
