"""Which backbones, devices and inputs the fused kernels accept."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from cmo_bench.kernels.fused_resnet32 import FusedResNet32Forward, supports_fused_kernels
from cmo_bench.models.resnet32 import ResNet32

pytest.importorskip("triton")
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def mock_compute_capability(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5) if device.index == 1 else (8, 0))


@pytest.mark.parametrize(
    ("experts", "image_size", "device", "dtype", "expected"),
    [
        (1, 32, "cuda", torch.bfloat16, True),
        (3, 64, "cuda", torch.float16, True),
        (1, 30, "cuda", torch.bfloat16, False),
        (1, 32, "cuda", torch.float32, False),
        (1, 32, "cuda:1", torch.float16, False),
        (1, 32, "cpu", torch.bfloat16, False),
    ],
)
def test_support_depends_on_size_device_and_dtype(experts, image_size, device, dtype, expected):
    assert supports_fused_kernels(ResNet32(experts=experts), image_size, torch.device(device), dtype) is expected


@pytest.mark.parametrize(
    "modify",
    [
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda backbone: backbone.shared.append(nn.Dropout()),
        lambda backbone: backbone.shared.register_forward_hook(print),
        lambda backbone: setattr(backbone.shared.bn1, "momentum", None),
        lambda backbone: setattr(backbone.shared.conv1, "padding_mode", "reflect"),
        lambda backbone: backbone.half(),
    ],
)
def test_modified_backbone_is_unsupported(modify):
    backbone = ResNet32()
    modify(backbone)
    assert not supports_fused_kernels(backbone, 32, CUDA, torch.bfloat16)
    with pytest.raises(ValueError, match="unmodified ResNet32"):
        FusedResNet32Forward(backbone, torch.bfloat16)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3, 32, 16), r"\[2, 3, 32, 16\]"), ((2, 1, 32, 32), r"\[2, 1, 32, 32\]"), ((0, 3, 32, 32), "batch size")],
)
def test_invalid_images_raise(shape, message):
    with pytest.raises(ValueError, match=message):
        FusedResNet32Forward(ResNet32(), torch.bfloat16)(torch.zeros(shape))


def test_evaluation_mode_raises():
    with pytest.raises(RuntimeError, match="training=False"):
        FusedResNet32Forward(ResNet32().eval(), torch.bfloat16)(torch.zeros(2, 3, 32, 32))


def test_unsupported_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from cmo_bench.kernels.fused_resnet32 import supports_fused_kernels
from cmo_bench.models.resnet32 import ResNet32
print(supports_fused_kernels(ResNet32(), 32, torch.device("cuda"), torch.bfloat16))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
