"""Post-hoc corrections for class imbalance: logit adjustment and τ-normalization."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cmo_bench.errors import UserError
from cmo_bench.models.classifier import Classifier
from cmo_bench.models.heads import LinearHead


@dataclass(frozen=True)
class Corrections:
    """The τ of each correction, or None to disable it."""

    logit_adjust: float | None = None  # Menon et al., ICLR 2021
    tau_norm: float | None = None  # Kang et al., ICLR 2020


class CorrectedClassifier(nn.Module):
    """Maps images [B, 3, H, W] to corrected logits [B, C], divided by `temperature`. Shares `model`'s backbone."""

    logit_offsets: Tensor

    def __init__(
        self, model: Classifier, class_counts: Tensor, corrections: Corrections, temperature: float = 1.0
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.model = model if corrections.tau_norm is None else _apply_tau_normalization(model, corrections.tau_norm)
        log_prior = (class_counts / class_counts.sum()).log().float()
        self.register_buffer("logit_offsets", ((corrections.logit_adjust or 0) * -log_prior).to(model.mean.device))
        self.eval()

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map `features` [experts, B, D] to corrected logits [B, C]."""
        return (self.model.compute_expert_logits(features).mean(0) + self.logit_offsets) / self.temperature

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(self.model.extract_features(images))


@torch.no_grad()
def _apply_tau_normalization(model: Classifier, tau: float) -> Classifier:
    if not isinstance(model.head, LinearHead):
        raise UserError("--tau-norm does not apply to a cosine head, whose class vectors are already normalized.")
    model = copy.deepcopy(model, memo={id(model.backbone): model.backbone})  # copies all but the backbone
    head = model.head
    assert isinstance(head, LinearHead)
    if model.class_scales is not None:
        head.weight.mul_(model.class_scales[:, None])
        model.class_scales = None
    head.weight.div_(head.weight.norm(dim=-1, keepdim=True).pow(tau).clamp_min(torch.finfo().tiny))
    head.bias.zero_()
    return model
