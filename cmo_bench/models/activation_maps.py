"""Class activation maps (Zhou et al., CVPR 2016)."""

import torch
from torch import Tensor, nn

from cmo_bench.errors import UserError
from cmo_bench.models.classifier import Classifier


def compute_activation_map(model: Classifier, image: Tensor, label: int) -> Tensor:
    """Return the contribution [h, w] of each spatial position of `image` [3, H, W] to the logit of `label`.

    With average pooling, the gradient equals the class weight vector, as in the original method. Using the
    gradient also covers backbones that have layers after the pooling.
    """
    if token_layer := getattr(model.backbone, "get_token_layer", lambda: None)():
        return _compute_token_map(model, image, label, *token_layer)
    with torch.no_grad():
        feature_maps = model.extract_feature_maps(image[None])
    if not isinstance(feature_maps, Tensor) or feature_maps.ndim != 4:
        raise UserError(
            "The backbone does not output feature maps, so it has no class activation map. Use a CNN or a plain ViT."
        )
    with torch.enable_grad():
        class_score = (model.pool_feature_maps(feature_maps.requires_grad_())[:, 0] * model.head.weight[:, label]).sum()
        (gradient,) = torch.autograd.grad(class_score, feature_maps)
    return (gradient.sum((2, 3), keepdim=True) * feature_maps.detach()).sum(1)[0]


def _compute_token_map(
    model: Classifier, image: Tensor, label: int, layer: nn.Module, grid_shape: tuple[int, int]
) -> Tensor:
    """Grad-CAM (Selvaraju et al., ICCV 2017) on the patch tokens that `layer` outputs, after any prefix tokens."""
    outputs: list[Tensor] = []
    with (
        layer.register_forward_hook(lambda _, __, tokens: outputs.append(tokens.requires_grad_())),
        torch.enable_grad(),
    ):
        class_score = (model.extract_features(image[None])[:, 0] * model.head.weight[:, label]).sum()
        (gradient,) = torch.autograd.grad(class_score, outputs)
    patch_slice = slice(-grid_shape[0] * grid_shape[1], None)
    return (outputs[0].detach()[0, patch_slice] @ gradient[0, patch_slice].sum(0)).view(grid_shape)
