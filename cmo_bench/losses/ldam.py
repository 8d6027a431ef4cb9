"""Label-distribution-aware margins (Cao et al., NeurIPS 2019)."""

from numpy.typing import ArrayLike
from torch import Tensor

from cmo_bench.losses.base import CrossEntropy
from cmo_bench.validation import NonNegative, Positive, validate_value


class LDAM(CrossEntropy):
    """Takes the logits of a cosine head, which are already `scale` times the cosine."""

    margins: Tensor

    def __init__(
        self, class_counts: ArrayLike | Tensor, *, max_margin: NonNegative = 0.5, scale: Positive = 30.0
    ) -> None:
        super().__init__(class_counts)
        largest_margin = validate_value(float(scale), Positive, "scale") * validate_value(
            float(max_margin), NonNegative, "max_margin"
        )
        margins = largest_margin * (self.class_counts.min() / self.class_counts) ** 0.25
        self.register_buffer("margins", margins, persistent=False)

    def per_image(self, logits: Tensor, labels: Tensor) -> Tensor:
        label_indices = labels[:, None]
        return super().per_image(logits.scatter_add(1, label_indices, -self.margins[label_indices]), labels)
