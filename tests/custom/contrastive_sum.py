from torch import nn

from cmo_bench.methods.bcl import BCL
from cmo_bench.methods.proco import ProCo


class ContrastiveSum(BCL, ProCo):
    """Both losses, so that one torchrun tests them. Without BatchNorm, they do not depend on the number of ranks."""

    def __init__(self, context, **settings):
        super().__init__(context, **settings)
        self.projection_head[1] = nn.Identity()

    def compute_contrastive_loss(self, projections, batch):
        return sum(base.compute_contrastive_loss(self, projections, batch) for base in (BCL, ProCo))
