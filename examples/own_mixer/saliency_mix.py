import torch
from torch import Tensor

from cmo_bench.mixing import Mixer


class SaliencyMix(Mixer):
    """Paste the foreground's most salient pixels, and weight the labels by the saliency that remains visible."""

    def __init__(self, *, max_area: float) -> None:
        super().__init__()
        self.max_area = max_area

    def forward(self, images: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
        saliency = (images - images.mean((3, 4), keepdim=True)).abs().mean(2, keepdim=True) + 1e-6
        ranks = saliency[1].flatten(1).argsort(descending=True).argsort().view_as(saliency[1])
        mask = ranks < params[:, None, None, None] * self.max_area * ranks[0].numel()
        visible_saliency = (saliency * torch.stack([~mask, mask])).sum((2, 3, 4))
        return torch.where(mask, images[1], images[0]), visible_saliency / visible_saliency.sum(0)
