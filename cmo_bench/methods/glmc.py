"""GLMC: global and local mixture consistency with cumulative re-weighting (Du et al., CVPR 2023)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from cmo_bench.errors import UserError
from cmo_bench.losses import Target
from cmo_bench.methods.base import CLASSIFICATION_TERM, ForegroundSpec, LoadFeatures, MethodContext, ViewSpec
from cmo_bench.methods.batch import Batch
from cmo_bench.methods.fine_tuning import FineTuningMethod
from cmo_bench.mixing.blend import Blend
from cmo_bench.mixing.uncorrected_paste import UncorrectedPaste
from cmo_bench.models.heads import LinearHead
from cmo_bench.validation import NonNegative, PositiveInt


class ViewOutputs(NamedTuple):
    """Each is [experts, b, ...]."""

    features: Tensor
    auxiliary_logits: Tensor
    projections: Tensor
    predictions: Tensor


class GLMC(FineTuningMethod):
    """Trains on a Mixup view and a CutMix view of the same image pairs, and makes their projections agree.

    Over the run, the weight moves from an auxiliary head's plain loss to the re-weighted loss of the model's head.

    Args:
        sampling_exponent: An image of a class of n images is drawn as a foreground with the weight n^−exponent.
        label_exponent: That class's label has the weight n^−exponent in the loss of the model's head.
        consistency_weight: The factor of the consistency term.
        projection_size: The output size of the projector and the predictor.
    """

    label_weights: Tensor

    def __init__(
        self,
        context: MethodContext,
        *,
        sampling_exponent: NonNegative,
        label_exponent: NonNegative,
        consistency_weight: NonNegative,
        projection_size: PositiveInt,
    ) -> None:
        super().__init__(context)
        if context.class_weights is not None:
            raise UserError("method=glmc re-weights classes itself, by method.label_exponent. Use reweight=none.")
        self.consistency_weight = consistency_weight
        self.view_specs = (ViewSpec(mixer=Blend()), ViewSpec(mixer=UncorrectedPaste()))
        self.foreground_spec = ForegroundSpec(r=sampling_exponent)
        label_weights = (-label_exponent * self.class_counts.double().log()).softmax(0) * len(self.class_counts)
        self.register_buffer("label_weights", label_weights.float(), persistent=False)
        experts, kaiming = self.model.experts, self.model.use_kaiming_head_init
        self.auxiliary_head = self.model.build_head(len(self.class_counts))
        self.projector = LinearHead(experts, self.feature_count, projection_size, kaiming=kaiming)
        self.predictor = LinearHead(experts, projection_size, projection_size, kaiming=kaiming)

    def initialize_model(self, load_features: LoadFeatures, seed: int) -> float:
        temperature = super().initialize_model(load_features, seed)
        if self.head_init == "probe":  # the first steps train the backbone through the auxiliary head
            self.auxiliary_head.load_state_dict(self.model.head.state_dict())
        return temperature

    def forward(self, batch: Batch) -> Tensor:
        # The views have the same labels and fractions, but separate BatchNorm statistics.
        (blended_images, target), (pasted_images, _) = self.mix_view(batch, 0), self.mix_view(batch, 1)
        outputs = [self._compute_outputs(images) for images in (blended_images, pasted_images)]
        return self.compute_total_loss(outputs, target, batch)

    def _compute_outputs(self, images: Tensor) -> ViewOutputs:
        features = self.extract_features(images)
        projections = self.projector(features)
        return ViewOutputs(features, self.auxiliary_head(features), projections, self.predictor(projections))

    def compute_total_loss(self, outputs: Sequence[ViewOutputs], target: Target, batch: Batch) -> Tensor:
        first, second = outputs
        # Unlike `reweight`, this divides by the batch size and not by the sum of the weights.
        weighted_target = target._replace(weights=target.shares * self.label_weights[target.labels])
        auxiliary_loss = self.loss(first.auxiliary_logits, target, first.features)
        auxiliary_loss = auxiliary_loss + self.loss(second.auxiliary_logits, target, second.features)
        reweighted_loss = self.compute_classification_loss(first.features, weighted_target, log=False)
        reweighted_loss = reweighted_loss + self.compute_classification_loss(
            second.features, weighted_target, log=False
        )
        similarities = F.cosine_similarity(first.predictions, second.projections.detach(), dim=-1)
        similarities = similarities + F.cosine_similarity(second.predictions, first.projections.detach(), dim=-1)
        consistency_loss = -batch.compute_mean(similarities.mean(0))

        # The divergence check needs a term on the scale of the plain loss of one view.
        self.log_term(CLASSIFICATION_TERM, auxiliary_loss / 2)
        self.log_term("reweighted_loss", reweighted_loss / 2)
        self.log_term("consistency_loss", consistency_loss)
        return auxiliary_loss.lerp(reweighted_loss, batch.progress**2) + self.consistency_weight * consistency_loss
