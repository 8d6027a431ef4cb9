"""Sharpness-aware minimization (Foret et al., ICLR 2021), as Rangwani et al. (NeurIPS 2022) apply it to long tails."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor


class SharpnessPerturbation:
    """Moves the parameters up their gradient, to where the step's second gradient is computed.

    Args:
        parameters: All trained parameters, which share one norm.
        radius: The length of the move.
        later_radii: Pairs of (progress, radius) in ascending order. Each applies from its progress on.
    """

    def __init__(self, parameters: Iterable[Tensor], radius: float, later_radii: Sequence[Sequence[float]]) -> None:
        self.parameters, self.radius, self.later_radii = list(parameters), radius, later_radii

    @contextlib.contextmanager
    def perturb_parameters(self, progress: Tensor, *, may_overflow: bool) -> Iterator[None]:
        """Consume the gradients, and restore the parameters exactly on exit."""
        parameters = [parameter for parameter in self.parameters if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        radius = torch.full_like(progress, self.radius)
        for start, later_radius in self.later_radii:
            radius = torch.where(progress >= start, later_radius, radius)
        with torch.no_grad():
            if may_overflow:  # non-finite weights would corrupt BatchNorm's statistics, even in a skipped step
                for gradient in gradients:
                    gradient.nan_to_num_(0, 0, 0)
            originals = torch._foreach_mul(parameters, 1)
            torch._foreach_mul_(gradients, radius / (torch.nn.utils.get_total_norm(gradients) + 1e-12))
            torch._foreach_add_(parameters, gradients)
        for parameter in parameters:
            parameter.grad = None
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(parameters, originals)
