"""Run a ResNet-32's training pass in Triton kernels, on the module's own parameters and buffers.

At 16 to 64 channels cuDNN and torch.compile are bound by launch latency and memory traffic; these kernels need five
launches per layer. Sums use float32 atomics, so the last bits of the results vary between runs.
This module imports Triton only when the kernels run.
"""

from importlib.util import find_spec
from typing import cast

import torch
from torch import Tensor, nn

from cmo_bench.kernels.layers import Layer, list_layers, split_into_chains
from cmo_bench.models.resnet32 import STANDARD_WIDTH, ResNet32

MIN_COMPUTE_CAPABILITY = (8, 0)
MAX_ACTIVATION_ELEMENTS = 2**30  # offsets are 32-bit, and masked ones exceed the tensor's size


def supports_image_size(image_size: int) -> bool:
    """Both stride-2 layers need an even input size, and BatchNorm needs more than one pixel."""
    return image_size >= 8 and image_size % 4 == 0


def supports_layer(layer: Layer) -> bool:
    conv, norm, _ = layer
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.padding, conv.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and conv.bias is None
        and conv.out_channels % 8 == 0  # 16-byte alignment of every pixel
        and type(norm) is nn.BatchNorm2d
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
    )


def supports_backbone(backbone: nn.Module) -> bool:
    """Whether the kernels compute what `backbone.forward` does. They call no submodule, and therefore no hook."""
    if type(backbone) is not ResNet32:
        return False
    modules = list(backbone.modules())
    leaves = [module for module in modules if not any(True for _ in module.children())]
    layer_types = [type(leaf) for leaf in leaves if type(leaf) is not nn.ReLU]
    return (
        layer_types == [nn.Conv2d, nn.BatchNorm2d] * (len(layer_types) // 2)
        and list_layers(backbone)[0].conv.out_channels == STANDARD_WIDTH  # the only width that is tested and tuned
        and all(supports_layer(layer) for layer in list_layers(backbone))
        and all(parameter.dtype == torch.float32 for parameter in backbone.parameters())
        and not any(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks for module in modules)
    )


def supports_fused_kernels(backbone: nn.Module, image_size: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether FusedResNet32Forward can replace `backbone` under autocast to `dtype`."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and dtype in (torch.bfloat16, torch.float16)
        and supports_image_size(image_size)
        and supports_backbone(backbone)
        and find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY
    )


class FusedResNet32Forward:
    """A replacement for `backbone(images)` in training mode. Each instance has its own side stream.

    Create it after moving `backbone` to its device. The first call for an image size compiles the kernels.
    """

    def __init__(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        if not supports_backbone(backbone):
            raise ValueError(f"The fused kernels need an unmodified ResNet32, but got a {type(backbone).__name__}.")
        self.dtype = dtype
        self.layers = list_layers(backbone)
        self.trunk, self.branches = split_into_chains(cast(ResNet32, backbone))
        self.device = self.trunk[0].conv.weight.device
        # Triton's interpreter runs on CPU tensors, without streams or compilation.
        self.side_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self.compiled_image_sizes: set[int] = set()

    def __call__(self, images: Tensor) -> Tensor:
        """Return channels-last feature maps [B, experts·D, h, w] in `dtype`, and update the BatchNorm buffers."""
        from cmo_bench.kernels.launches import compile_in_parallel
        from cmo_bench.kernels.passes import ChainFunction, list_parameters, record_launches

        self.validate_call(images)
        images = images.to(self.dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)
        with torch.cuda.device_of(images):
            if images.is_cuda and images.shape[2] not in self.compiled_image_sizes:
                compile_in_parallel(record_launches(self.trunk, self.branches, images[:1]))
                self.compiled_image_sizes.add(images.shape[2])
            feature_maps = ChainFunction.apply(images, self.trunk, self.side_stream, *list_parameters(self.trunk))
            expert_maps = [
                ChainFunction.apply(feature_maps, branch, self.side_stream, *list_parameters(branch))
                for branch in self.branches
            ]
        return torch.cat(expert_maps, dim=1) if expert_maps else feature_maps

    def validate_call(self, images: Tensor) -> None:
        stem, size = self.trunk[0].conv, images.shape[-1]
        if images.shape[1:] != (stem.in_channels, size, size) or not supports_image_size(size):
            raise ValueError(
                f"images must have shape [batch, {stem.in_channels}, size, size], where size is a multiple of 4 "
                f"and at least 8, but has shape {list(images.shape)}."
            )
        max_batch_size = MAX_ACTIVATION_ELEMENTS // (stem.out_channels * size * size)
        if not 1 <= len(images) <= max_batch_size:
            raise ValueError(f"The batch size must be between 1 and {max_batch_size}, but is {len(images)}.")
        if images.device != self.device:
            raise ValueError(f"images is on device {images.device}, but the backbone is on {self.device}.")
        if not all(layer.norm.training for layer in self.layers):
            raise RuntimeError("The fused kernels use batch statistics, but a BatchNorm layer has training=False.")
