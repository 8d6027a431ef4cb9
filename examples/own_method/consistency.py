from torch import Tensor, nn
from torch.nn import functional as F

from cmo_bench.methods import Batch, Method, MethodContext, ViewSpec


class Consistency(Method):
    """Classify a mixed view, and predict its features from a strongly augmented view."""

    def __init__(self, context: MethodContext, *, weight: float) -> None:
        super().__init__(context)
        self.weight = weight
        self.view_specs = (ViewSpec(mixer=self.mixer), ViewSpec(transform="strong"))
        self.predictor = nn.Linear(self.feature_count, self.feature_count)

    def forward(self, batch: Batch) -> Tensor:
        images, target = self.mix_view(batch, 0)
        strong_images, _ = self.mix_view(batch, 1)
        features = self.extract_features(images)
        predicted_features = self.predictor(self.extract_features(strong_images))
        distances = 1 - F.cosine_similarity(predicted_features, features.detach(), dim=-1).mean(0)
        consistency = batch.compute_mean(distances * target.fractions[0])  # only the background is shared
        self.log_term("consistency", consistency)
        return self.compute_classification_loss(features, target) + self.weight * consistency
