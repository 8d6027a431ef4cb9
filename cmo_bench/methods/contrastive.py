"""What BCL and ProCo share: a classified view, two projected views and a projection head."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cmo_bench.errors import UserError
from cmo_bench.methods.base import MethodContext, ViewSpec
from cmo_bench.methods.batch import Batch
from cmo_bench.methods.fine_tuning import FineTuningMethod

ContrastiveTransformName = Literal["simclr", "mocov2"]


def build_projection_head(feature_count: int, hidden_size: int, projection_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(feature_count, hidden_size),
        nn.BatchNorm1d(hidden_size),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_size, projection_size),
    )


class ContrastiveMethod(FineTuningMethod):
    """Adds a contrastive loss on views 1 and 2 to the classification loss of view 0, which alone is mixed.

    Args:
        classification_weight: The factor of the classification loss.
        contrastive_weight: The factor of the contrastive loss.
        temperature: Divides the projections' cosine similarities.
        hidden_size: The width of the projection head's hidden layer.
        projection_size: P, the dimension of a projection.
        view_transform: The augmentation of views 1 and 2.
    """

    def __init__(
        self,
        context: MethodContext,
        *,
        classification_weight: float,
        contrastive_weight: float,
        temperature: float,
        hidden_size: int,
        projection_size: int,
        view_transform: ContrastiveTransformName,
    ) -> None:
        super().__init__(context)
        if self.model.experts > 1:
            raise UserError(
                f"{type(self).__name__} needs model.experts=1, not {self.model.experts}. "
                "Use a single-expert loss such as loss=bsce."
            )
        self.classification_weight, self.contrastive_weight = classification_weight, contrastive_weight
        self.temperature = temperature
        self.projection_head = build_projection_head(self.feature_count, hidden_size, projection_size)
        self.view_specs = (ViewSpec(mixer=self.mixer), ViewSpec(view_transform), ViewSpec(view_transform))

    def forward(self, batch: Batch) -> Tensor:
        images, target = self.mix_view(batch)
        # One batch, so that every BatchNorm layer, the projection head's included, normalizes over all three views.
        features = self.extract_features(torch.cat([images, *(view.images[0] / 255 for view in batch.views[1:])]))
        projections = self.projection_head(features[0]).unflatten(0, (3, -1))[1:]
        classification_loss = self.compute_classification_loss(features[:, : len(images)], target)
        contrastive_loss = self.compute_contrastive_loss(F.normalize(projections, dim=-1), batch)
        self.log_term("contrastive_loss", contrastive_loss)
        return self.classification_weight * classification_loss + self.contrastive_weight * contrastive_loss

    def compute_contrastive_loss(self, projections: Tensor, batch: Batch) -> Tensor:
        """Return the loss of this rank's unit `projections` [2, b, P]."""
        raise NotImplementedError
