"""Choose between the fused kernels and torch for each call of a backbone, and record the choice."""

import logging
import types

import torch
from torch import Tensor, nn

from cmo_bench.kernels.fused_resnet32 import FusedResNet32Forward, supports_backbone
from cmo_bench.kernels.layers import list_layers

log = logging.getLogger(__name__)


class KernelDispatcher:
    """Overrides `backbone.forward`, so that direct calls reach the kernels too. Copies of `backbone` run torch."""

    def __init__(self, backbone: nn.Module, dtype: torch.dtype) -> None:
        self.backbone, self.dtype = backbone, dtype
        self.fused_forward: FusedResNet32Forward | None = None
        self.used_kernels: set[str] = set()

        def forward(module: nn.Module, images: Tensor) -> Tensor:
            if module is backbone and module.training:
                return self._run_training_pass(images)
            return type(module).forward(module, images)

        backbone.forward = types.MethodType(forward, backbone)  # `deepcopy` binds a method to the copy

    def get_used_kernels(self) -> str:
        """Return "triton" or "torch", or "mixed" if each has run a training pass."""
        return "mixed" if len(self.used_kernels) > 1 else next(iter(self.used_kernels), "torch")

    def _run_training_pass(self, images: Tensor) -> Tensor:
        if fused_forward := self._get_fused_forward(images):
            self.used_kernels.add("triton")
            return fused_forward(images)
        if "torch" not in self.used_kernels:
            log.info(
                "Using torch for a call that trainer.kernels=triton does not support: the backbone has a hook, a "
                "modified layer or frozen BatchNorm statistics, or its input has an unsupported shape or precision."
            )
            self.used_kernels.add("torch")
        return type(self.backbone).forward(self.backbone, images)

    def _get_fused_forward(self, images: Tensor) -> FusedResNet32Forward | None:
        """Checked at every call, since a method can add a hook or replace a layer at any time."""
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else images.dtype
        if dtype != self.dtype or not supports_backbone(self.backbone):
            return None
        if self.fused_forward is None or self.fused_forward.layers != list_layers(self.backbone):
            self.fused_forward = FusedResNet32Forward(self.backbone, self.dtype)
        try:
            self.fused_forward.validate_call(images)
        except (ValueError, RuntimeError):
            return None
        return self.fused_forward
