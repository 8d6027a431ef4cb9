"""Balanced contrastive learning (Zhu et al., CVPR 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cmo_bench.methods.base import MethodContext
from cmo_bench.methods.batch import Batch
from cmo_bench.methods.contrastive import ContrastiveMethod, ContrastiveTransformName, build_projection_head
from cmo_bench.validation import NonNegative, Positive, PositiveInt


class BCL(ContrastiveMethod):
    """A supervised contrastive loss whose denominator averages within each class, with one prototype per class.

    A second head maps the classifier's weight vectors to the prototypes. `ContrastiveMethod` has the arguments.
    """

    def __init__(
        self,
        context: MethodContext,
        *,
        classification_weight: NonNegative,
        contrastive_weight: NonNegative,
        temperature: Positive,
        hidden_size: PositiveInt,
        projection_size: PositiveInt,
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
        self.prototype_head = build_projection_head(self.feature_count, hidden_size, projection_size)
        if getattr(self.model.backbone, "use_kaiming_head_init", False):
            for layer in (*self.projection_head, *self.prototype_head):
                if isinstance(layer, nn.Linear):
                    nn.init.kaiming_normal_(layer.weight)

    def compute_contrastive_loss(self, projections: Tensor, batch: Batch) -> Tensor:
        prototypes = F.normalize(self.prototype_head(self.model.head.weight[0]))
        # The keys are both views of the global batch, then the prototypes. The anchors are this rank's projections.
        keys = torch.cat([*batch.gather_rows(projections.transpose(0, 1)).unbind(1), prototypes])
        key_indices, labels = torch.arange(len(keys), device=keys.device), batch.views[1].labels[0]
        class_indices = key_indices[: len(prototypes)]
        key_labels = torch.cat([labels, labels, class_indices])
        key_class_sizes = (2 * (class_indices[:, None] == labels).sum(1) + 1)[key_labels]
        anchor_indices = torch.stack([batch.shard_indices, batch.shard_indices + batch.size])[..., None]

        is_anchor, is_same_class = anchor_indices == key_indices, key_labels[anchor_indices] == key_labels
        similarities = (projections / self.temperature) @ keys.T  # [2, b, 2B + C]
        divisors = key_class_sizes - is_same_class.to(similarities.dtype)
        log_denominators = (similarities - divisors.log()).masked_fill(is_anchor, -torch.inf).logsumexp(-1)
        positive_means = (similarities * ((is_same_class ^ is_anchor) / divisors)).sum(-1)
        return batch.compute_mean(log_denominators - positive_means) / 2
