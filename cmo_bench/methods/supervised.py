"""Supervised training on one view, which is the method of CMO and its baselines."""

from torch import Tensor

from cmo_bench.methods.batch import Batch
from cmo_bench.methods.fine_tuning import FineTuningMethod


class Supervised(FineTuningMethod):
    """Minimizes the classification loss of one mixed view."""

    def forward(self, batch: Batch) -> Tensor:
        images, target = self.mix_view(batch)
        return self.compute_classification_loss(self.extract_features(images), target, log=False)
