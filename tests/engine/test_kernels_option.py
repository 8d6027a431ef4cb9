"""`trainer.kernels` on a CPU, where the Triton kernels do not apply. tests/kernels covers the kernels themselves."""

import copy
import dataclasses

import pytest
import torch
from support import DIGITS_ARGV, assert_same_weights, get_error_message, read_result, run_cli, train_with_cli

from cmo_bench import build
from cmo_bench.kernels.dispatch import KernelDispatcher
from cmo_bench.kernels.fused_resnet32 import FusedResNet32Forward
from cmo_bench.methods.supervised import Supervised
from cmo_bench.models.resnet32 import ResNet32

RESNET32_ARGV = ("dataset=digitslt", "trainer.epochs=1", "transform.size=8", "trainer.device=cpu")


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_kernels_keep_the_run_hash_and_fall_back_to_torch(kernels):
    expected_run = train_with_cli(*RESNET32_ARGV)
    run_directory = train_with_cli(*RESNET32_ARGV, f"trainer.kernels={kernels}", "out=other")
    assert run_directory.parts[-3:] == expected_run.parts[-3:]
    assert_same_weights(run_directory, expected_run)
    assert [read_result(path)["environment"]["kernels"] for path in (run_directory, expected_run)] == ["torch"] * 2


@pytest.fixture
def fused_calls(monkeypatch):
    """Selects the kernels on a CPU, replaces them by their layers' torch modules, and records each batch size."""
    batch_sizes, build_runtime = [], build.build_runtime

    def run_stub_kernels(fused_forward, images):
        batch_sizes.append(len(images))
        for conv, norm, _ in fused_forward.layers:
            images = norm(conv(images)).relu()
        return images

    monkeypatch.setattr(FusedResNet32Forward, "__call__", run_stub_kernels)
    monkeypatch.setattr(
        build, "build_runtime", lambda *args: dataclasses.replace(build_runtime(*args), kernels="triton")
    )
    return batch_sizes


@pytest.mark.parametrize(
    ("run_backbone", "expected_kernels", "expected_image_count"),
    [
        (lambda backbone, images: backbone(images), "triton", 405),
        (lambda backbone, images: backbone.branches[0](backbone.shared(images)), "torch", 0),
        (lambda backbone, images: backbone(images[..., :7]), "torch", 0),
        (lambda backbone, images: backbone(images) + backbone(images[..., :7]), "mixed", 405),
    ],
    ids=["direct call", "submodules", "unsupported shape", "both shapes"],
)
def test_result_records_the_kernels_that_ran(
    monkeypatch, fused_calls, run_backbone, expected_kernels, expected_image_count
):
    def extract_features(method, images):
        return method.model.pool_feature_maps(run_backbone(method.model.backbone, images))

    monkeypatch.setattr(Supervised, "extract_features", extract_features)
    assert read_result(train_with_cli(*RESNET32_ARGV))["environment"]["kernels"] == expected_kernels
    assert sum(fused_calls) == expected_image_count


@pytest.mark.parametrize(("hook_epoch", "expected_kernels"), [(0, "torch"), (1, "mixed")])
def test_hook_on_backbone_falls_back_to_torch(monkeypatch, fused_calls, hook_epoch, expected_kernels):
    hook_batch_sizes = []

    def record_batch_size(module, inputs):
        if module.training:
            hook_batch_sizes.append(len(inputs[0]))

    def register_hook(method, epoch):
        if epoch == hook_epoch:
            method.model.backbone.shared.layer1.register_forward_pre_hook(record_batch_size)

    monkeypatch.setattr(Supervised, "start_epoch", register_hook)
    assert read_result(train_with_cli(*RESNET32_ARGV, "trainer.epochs=2"))["environment"]["kernels"] == expected_kernels
    assert (sum(fused_calls), sum(hook_batch_sizes)) == (405 * hook_epoch, 405 * (2 - hook_epoch))


@pytest.mark.parametrize(
    ("override", "passes_per_image"),
    [
        ("method=bcl", 3),
        ("method=proco", 3),
        ("method=glmc", 2),
        ("optimizer.sam_radius=0.05", 2),
    ],
)
def test_methods_run_every_pass_on_the_kernels(fused_calls, override, passes_per_image):
    run_directory = train_with_cli(*RESNET32_ARGV, override, "trainer.batch_size=405")
    assert read_result(run_directory)["environment"]["kernels"] == "triton"
    assert sum(fused_calls) == 405 * passes_per_image


def test_copy_of_backbone_runs_torch_on_its_own_weights(fused_calls):
    backbone = ResNet32()
    KernelDispatcher(backbone, torch.float32)
    teacher = copy.deepcopy(backbone)
    for parameter in teacher.parameters():
        torch.nn.init.zeros_(parameter)
    assert not teacher(torch.rand(2, 3, 8, 8)).any()
    assert not fused_calls


def test_call_outside_autocast_keeps_float32(fused_calls):
    backbone = ResNet32()
    dispatcher = KernelDispatcher(backbone, torch.bfloat16)
    assert backbone(torch.rand(2, 3, 8, 8)).dtype == torch.float32
    assert (dispatcher.get_used_kernels(), fused_calls) == ("torch", [])


def test_repeat_accepts_kernels():
    run_directory = train_with_cli(*DIGITS_ARGV)
    repeated_run = train_with_cli("repeat", run_directory, "trainer.kernels=triton", "--trust")
    assert repeated_run == run_directory.with_name("seed1")
    assert "kernels: triton" in (repeated_run / "config.yaml").read_text()


def test_help_and_errors_name_kernels():
    assert "trainer.kernels" in run_cli("--help").stdout
    message = get_error_message(*DIGITS_ARGV, "trainer.kernels=cuda")
    assert "trainer.kernels" in message
    assert "triton" in message
