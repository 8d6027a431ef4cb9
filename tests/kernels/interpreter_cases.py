"""Cases that test_interpreter.py runs in a subprocess, because Triton reads TRITON_INTERPRET when it is imported."""

import copy

import pytest
import torch
from torch import nn

from cmo_bench.kernels import launches, resnet32_kernels
from cmo_bench.kernels.fused_resnet32 import FusedResNet32Forward
from cmo_bench.kernels.launch_configs import LaunchConfig
from cmo_bench.models.resnet32 import ResNet32


@pytest.fixture(autouse=True)
def patch_range(monkeypatch):
    """Triton 3.6's interpreter converts loop bounds with int(array), which NumPy 2.4 rejects for shape (1,)."""

    def create_range(*bounds):
        return range(*(bound.handle.data.item() for bound in bounds))

    monkeypatch.setattr(resnet32_kernels, "range", create_range, raising=False)


def build_backbone(experts=1, blocks_per_stage=5, memory_format=torch.channels_last):
    torch.manual_seed(0)
    backbone = ResNet32(experts=experts).to(memory_format=memory_format)
    for stage in [backbone.shared.layer1, *(stage for branch in backbone.branches for stage in branch)]:
        del stage[blocks_per_stage:]
    for module in backbone.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.2)
            nn.init.normal_(module.running_mean)
    return backbone


def assert_relative_error_is_small(actual, expected, name):
    assert actual.shape == expected.shape, name
    assert (actual.double() - expected).norm() <= 1e-4 * expected.double().norm(), name


def assert_buffers_match(backbone, reference):
    for name, buffer in backbone.named_buffers():
        assert_relative_error_is_small(buffer, reference.get_buffer(name), name)


def assert_step_matches_float64(backbone, views):
    reference, forward = copy.deepcopy(backbone).double(), FusedResNet32Forward(backbone, torch.float32)
    reference_views = [view.detach().double().requires_grad_(view.requires_grad) for view in views]
    actual = torch.cat([forward(view) for view in views])
    expected = torch.cat([reference(view) for view in reference_views])
    output_gradient = torch.randn(expected.shape)
    actual.backward(output_gradient)
    expected.backward(output_gradient.double())

    assert_relative_error_is_small(actual, expected, "feature maps")
    assert_buffers_match(backbone, reference)
    for name, parameter in backbone.named_parameters():
        assert_relative_error_is_small(parameter.grad, reference.get_parameter(name).grad, name)
    for view, reference_view in zip(views, reference_views, strict=True):
        if view.requires_grad:
            assert_relative_error_is_small(view.grad, reference_view.grad, "images")


def test_full_depth_with_a_partial_batch():
    assert_step_matches_float64(build_backbone(), [torch.randn(3, 3, 8, 8)])


def test_two_views_with_image_gradients_and_contiguous_weights():
    backbone = build_backbone(blocks_per_stage=1, memory_format=torch.contiguous_format)
    assert_step_matches_float64(backbone, [torch.randn(count, 3, 12, 12, requires_grad=True) for count in (2, 1)])


def test_three_experts():
    assert_step_matches_float64(build_backbone(experts=3, blocks_per_stage=1), [torch.randn(3, 3, 8, 8)])


def test_layers_wider_than_a_tile():
    backbone = build_backbone(blocks_per_stage=1)
    stage = backbone.branches[0].layer3
    stage[0] = type(stage[0])(32, 96).to(memory_format=torch.channels_last)
    assert_step_matches_float64(backbone, [torch.randn(2, 3, 8, 8)])


def test_pixel_groups_and_split_reductions(monkeypatch):
    config = LaunchConfig(block_pixels=64, block_columns=128, group_pixels=4, program_count=2)
    monkeypatch.setattr(launches, "get_launch_config", lambda key: config)
    assert_step_matches_float64(build_backbone(blocks_per_stage=1), [torch.randn(3, 3, 8, 8)])


def test_no_grad_updates_the_buffers():
    backbone, images = build_backbone(blocks_per_stage=1), torch.randn(2, 3, 8, 8)
    reference = copy.deepcopy(backbone).double()
    with torch.no_grad():
        actual = FusedResNet32Forward(backbone, torch.float32)(images)
        assert_relative_error_is_small(actual, reference(images.double()), "feature maps")
    assert_buffers_match(backbone, reference)


def test_autograd_adopts_gradients_of_either_layout_without_copying():
    backbone = build_backbone(blocks_per_stage=1)
    backbone.shared.to(memory_format=torch.contiguous_format)
    FusedResNet32Forward(backbone, torch.float32)(torch.randn(1, 3, 8, 8)).sum().backward()
    assert len({parameter.grad.untyped_storage().data_ptr() for parameter in backbone.parameters()}) == 1
