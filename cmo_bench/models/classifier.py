"""Input normalization, a backbone and a head, as one module."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.models.heads import CosineHead, LinearHead, NormalizedHead
from cmo_bench.models.resnet32 import BasicBlock

HeadKind = Literal["linear", "cosine", "normalized"]
ModuleT = TypeVar("ModuleT", bound=nn.Module)

PLAIN_LAYER_TYPES = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Sequential, nn.ModuleList, BasicBlock}  # no custom copying
IMMUTABLE_TYPES = {bool, int, float, str, NoneType}
CONTAINER_TYPES = {OrderedDict, dict, set}


def to_channels_last(images: Tensor) -> Tensor:
    """Return `images` [B, 3, H, W] in the memory format that convolutions run fastest on."""
    return images.contiguous(memory_format=torch.channels_last)


def move_to_device(module: ModuleT, device: torch.device) -> ModuleT:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Classifier(nn.Module):
    """Maps float RGB images [B, 3, H, W] in 0–1 to logits [B, C].

    Args:
        backbone: Returns feature maps [B, experts·D, h, w], which are averaged, or features [B, experts·D]. Optional:
            `feature_count`, D, which saves a forward pass when the model is built;
            `pool_features`, a method from its output to features;
            `get_token_layer`, a method that returns the layer and grid of its patch tokens, for activation maps;
            `normalization`, the (mean, std) that its pretrained weights expect;
            `use_kaiming_head_init`, true to initialize a linear head with Kaiming-normal weights;
            `supports_batch_norm_fusion`, true if each BatchNorm declared after a convolution takes only its output.
        class_count: C.
        image_size: H and W.
        normalization: The (mean, std) to use if the backbone has none.
        head: The kind of head, with one weight matrix for each expert.
        scale: The factor of a cosine or normalized head's logits.
        experts: The number of experts, whose logits are averaged.
        class_scales: Whether each class's logit has a learned factor, as in LWS.
        allow_kaiming_head_init: With false, the backbone's `use_kaiming_head_init` is ignored.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        *,
        class_count: int,
        image_size: int,
        normalization: tuple[Sequence[float], Sequence[float]],
        head: HeadKind = "linear",
        scale: float = 30.0,
        experts: int = 1,
        class_scales: bool = False,
        allow_kaiming_head_init: bool = True,
    ) -> None:
        super().__init__()
        self.backbone, self.experts, self.is_backbone_frozen = backbone, experts, False
        mean, std = getattr(backbone, "normalization", None) or normalization
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.feature_count: int = getattr(backbone, "feature_count", None) or self._infer_feature_count(image_size)
        self.use_kaiming_head_init: bool = allow_kaiming_head_init and getattr(backbone, "use_kaiming_head_init", False)
        self._head_kind, self._head_scale = head, scale
        self.head = self.build_head(class_count)
        self.class_scales = nn.Parameter(torch.ones(class_count)) if class_scales else None

    def build_head(self, class_count: int) -> LinearHead | CosineHead:
        """Return a newly initialized head of this model's kind."""
        shape = (self.experts, self.feature_count, class_count)
        if self._head_kind == "linear":
            return LinearHead(*shape, kaiming=self.use_kaiming_head_init)
        return (CosineHead if self._head_kind == "cosine" else NormalizedHead)(*shape, scale=self._head_scale)

    @torch.no_grad()
    def _infer_feature_count(self, image_size: int) -> int:
        self.backbone.eval()
        try:
            return self.extract_features(torch.zeros(1, 3, image_size, image_size)).shape[-1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"The model fails at transform.size={image_size}: {format_error_summary(error)}") from None
        finally:
            self.backbone.train()

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def extract_feature_maps(self, images: Tensor) -> Tensor:
        return self.backbone(self.normalize_images(images))

    def pool_feature_maps(self, feature_maps: Tensor) -> Tensor:
        """Return features [experts, B, D], in float32 whatever the backbone's precision."""
        if pool_features := getattr(self.backbone, "pool_features", None):
            features = pool_features(feature_maps).float()
        else:
            features = feature_maps.float().mean((2, 3)) if feature_maps.ndim == 4 else feature_maps.float()
        return features.unflatten(1, (self.experts, -1)).transpose(0, 1)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return features [experts, B, D]."""
        return self.pool_feature_maps(self.extract_feature_maps(images))

    def compute_expert_logits(self, features: Tensor) -> Tensor:
        """Return logits [experts, B, C]."""
        logits = self.head(features)
        return logits if self.class_scales is None else logits * self.class_scales

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_expert_logits(self.extract_features(images)).mean(0)

    def freeze_all_except(self, trainable: nn.Module | nn.Parameter) -> None:
        """Freeze every other parameter, and the backbone's BatchNorm statistics."""
        self.requires_grad_(False)
        trainable.requires_grad_(True)
        self.is_backbone_frozen = True

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        if self.is_backbone_frozen:
            self.backbone.eval()
        return self

    def copy_for_inference(self) -> "Classifier":
        """Return a copy in evaluation mode, with BatchNorm fused into the convolutions where that is safe."""
        model = _copy_frozen_module(self).eval()
        if getattr(model.backbone, "supports_batch_norm_fusion", False):
            for parent in list(model.backbone.modules()):
                for (name, conv), (next_name, norm) in itertools.pairwise(list(parent.named_children())):
                    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                        setattr(parent, name, _fuse_batch_norm(conv, norm))
                        setattr(parent, next_name, nn.Identity())
        return model


def _copy_frozen_module(module: ModuleT) -> ModuleT:
    """A deep copy without gradients. `deepcopy` is slow, so the most frequent layers are copied into its memo."""
    layers = [layer for layer in module.modules() if type(layer) in PLAIN_LAYER_TYPES]
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        memo |= {id(buffer): buffer.detach().clone() for buffer in layer._buffers.values() if buffer is not None}
        for parameter in layer._parameters.values():
            if type(parameter) is nn.Parameter:
                memo[id(parameter)] = nn.Parameter(parameter.detach().clone(), requires_grad=False)

    for layer in layers:
        attributes = layer.__getstate__()
        for name, value in attributes.items():
            value_type = type(value)
            if value_type in CONTAINER_TYPES and not value:  # as most hook tables are
                attributes[name] = value_type()
            elif value_type not in IMMUTABLE_TYPES:
                attributes[name] = copy.deepcopy(value, memo)
        vars(memo[id(layer)]).update(attributes)
    return copy.deepcopy(module, memo).requires_grad_(False)


def _fuse_batch_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    """Like `fuse_conv_bn_eval`, without its deep copy. `conv` is not modified, since other layers may share it."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    weight, bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    fused_conv = copy.copy(conv)
    fused_conv._parameters = {"weight": weight, "bias": bias}
    return fused_conv
