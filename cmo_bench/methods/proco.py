"""Probabilistic contrastive learning (Du et al., TPAMI 2024)."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F

from cmo_bench.methods.base import MethodContext
from cmo_bench.methods.batch import Batch
from cmo_bench.methods.contrastive import ContrastiveMethod, ContrastiveTransformName
from cmo_bench.validation import NonNegative, Positive, PositiveInt, RangeConstraint

INITIAL_MEAN_LENGTH = 0.9  # of a class without samples
MAX_CONCENTRATION = 1e5

# The error of `compute_vmf_logits` grows as the dimension falls.
ProjectionSize = Annotated[int, RangeConstraint("at least 32", lambda value: value >= 32)]


def compute_vmf_logits(cosines: Tensor, concentrations: Tensor, dimension: int, temperature: float) -> Tensor:
    """Return log E[exp(v·w/τ)] for w from a von Mises–Fisher distribution, where `cosines` is v·μ.

    That is G(‖κμ + v/τ‖) − G(κ), with G(x) = log I_n(x) − n·log x and n = `dimension`/2 − 1. Debye's expansion
    (DLMF 10.41.3) gives G(x) ≈ s − n·log(n + s) − log(2πs)/2 + (3 − 5n²/s²)/(24s), with s² = x² + n², for every x.
    The difference is written in terms of the increment of s, which avoids cancellation in float32.
    """
    order = dimension / 2 - 1

    def compute_correction(root: Tensor) -> Tensor:
        return (1 / 8 - 5 * order**2 / 24 * root.pow(-2)) / root

    initial_square = concentrations.square() + order**2
    square_increment = cosines * (2 / temperature * concentrations) + temperature**-2
    initial_root, root = initial_square.sqrt(), (initial_square + square_increment).sqrt()
    increment = square_increment / (initial_root + root)
    return (
        increment.sub((increment / (order + initial_root)).log1p(), alpha=order)
        .sub((increment / initial_root).log1p(), alpha=0.5)
        .add(compute_correction(root) - compute_correction(initial_root))
    )


class ProCo(ContrastiveMethod):
    """Contrasts each projection with a von Mises–Fisher distribution per class. `ContrastiveMethod` has the arguments.

    The distributions are estimated from the previous epoch and the current one so far. Each `*_totals` buffer is
    [C, P + 1]: a class's sum of projections, then their count.
    """

    allow_kaiming_head_init = False  # as in the official code
    initial_means: Tensor
    log_prior: Tensor
    previous_epoch_totals: Tensor
    epoch_totals: Tensor
    step_totals: Tensor
    is_first_pass: Tensor

    def __init__(
        self,
        context: MethodContext,
        *,
        classification_weight: NonNegative,
        contrastive_weight: NonNegative,
        temperature: Positive,
        hidden_size: PositiveInt,
        projection_size: ProjectionSize,
        view_transform: ContrastiveTransformName,
    ) -> None:
        super().__init__(
            context,
            classification_weight=classification_weight,
            contrastive_weight=contrastive_weight,
            temperature=temperature,
            hidden_size=hidden_size,
            projection_size=projection_size,
            view_transform=view_transform,
        )
        class_count = len(self.class_counts)
        directions = F.normalize(torch.randn(class_count, projection_size))
        self.register_buffer("initial_means", INITIAL_MEAN_LENGTH * directions)
        self.register_buffer("log_prior", (self.class_counts / self.class_counts.sum()).log(), persistent=False)
        for name in ("previous_epoch_totals", "epoch_totals", "step_totals"):
            self.register_buffer(name, torch.zeros(class_count, projection_size + 1), persistent=name != "step_totals")
        self.register_buffer("is_first_pass", torch.tensor(True), persistent=False)

    def start_epoch(self, epoch: int) -> None:
        super().start_epoch(epoch)
        self.previous_epoch_totals.copy_(self.epoch_totals)
        self.epoch_totals.zero_()

    def finish_step(self, batch: Batch) -> None:
        self.epoch_totals.add_(self.step_totals)
        self.is_first_pass.fill_(True)

    def compute_contrastive_loss(self, projections: Tensor, batch: Batch) -> Tensor:
        directions, concentrations = self._estimate_distributions(projections, batch)
        cosines = projections @ directions.mT
        logits = compute_vmf_logits(cosines, concentrations.mT, projections.shape[-1], self.temperature)
        labels = batch.views[1].labels[0, batch.shard_indices].repeat(2)
        losses = F.cross_entropy((logits + self.log_prior).flatten(0, 1), labels, reduction="none")
        return batch.compute_mean(losses.view(2, -1)) / 2

    @torch.no_grad()
    def _estimate_distributions(self, projections: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return μ [2, C, P] and κ [2, C, 1]: with the global batch's view 1 added, then with both views added."""
        samples = F.pad(batch.gather_rows(projections.transpose(0, 1)).transpose(0, 1), (0, 1), value=1)
        is_member = torch.arange(len(self.log_prior), device=samples.device)[:, None] == batch.views[1].labels[0]
        step_totals = is_member.to(samples.dtype) @ samples  # unlike index_add, deterministic on a GPU
        step_totals[1].add_(step_totals[0])
        # SAM's second pass has perturbed parameters, so its projections are not kept.
        self.step_totals.copy_(torch.where(self.is_first_pass, step_totals[1], self.step_totals))
        self.is_first_pass.fill_(False)

        totals = self.previous_epoch_totals + self.epoch_totals + step_totals
        sums, counts = totals[..., :-1], totals[..., -1:]
        means = torch.where(counts > 0, sums / counts, self.initial_means)
        lengths = means.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        concentrations = means.shape[-1] * lengths / (1 - lengths.square()).clamp_min(0)
        return means / lengths, concentrations.clamp_max(MAX_CONCENTRATION)
