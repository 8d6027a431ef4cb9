"""The compiled kernels on a GPU: accuracy relative to torch's autocast, CUDA graphs and float16 overflow."""

import copy

import pytest
import torch

from cmo_bench.kernels.fused_resnet32 import FusedResNet32Forward, supports_fused_kernels
from cmo_bench.models.resnet32 import ResNet32

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")]


def build_backbone(experts=1, memory_format=torch.channels_last):
    torch.manual_seed(0)
    return ResNet32(experts=experts).to("cuda", memory_format=memory_format)


def concatenate(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def run_step(backbone, forward, views):
    """Return the feature maps, gradients and floating-point buffers after one backward pass over `views`."""
    backbone.zero_grad()
    maps = torch.cat([forward(view) for view in views])
    maps.float().mean((2, 3)).square().sum().backward()
    return {
        "feature maps": concatenate([maps]),
        "gradients": concatenate(parameter.grad for parameter in backbone.parameters()),
        "buffers": concatenate(buffer for buffer in backbone.buffers() if buffer.is_floating_point()),
    }


def compute_errors(actual, expected):
    return {name: float((actual[name] - expected[name]).norm() / expected[name].norm()) for name in expected}


def assert_error_within_bound(actual, backbone, views, dtype):
    """`actual` must be at most 1.5 times as far from float64 as torch's autocast, starting from `backbone`."""
    reference, baseline = copy.deepcopy(backbone).double(), copy.deepcopy(backbone)
    expected = run_step(reference, reference, [view.double() for view in views])
    baseline_errors = compute_errors(run_step(baseline, torch.autocast("cuda", dtype)(baseline), views), expected)
    for name, error in compute_errors(actual, expected).items():
        print(f"{name}: relative error {error:.2e}, torch {baseline_errors[name]:.2e}")
        assert error <= 1.5 * baseline_errors[name], name


@pytest.mark.parametrize(
    ("dtype", "experts", "batch_sizes", "memory_format"),
    [
        (torch.bfloat16, 1, [128], torch.channels_last),
        (torch.float16, 1, [128], torch.channels_last),
        (torch.bfloat16, 1, [95, 1], torch.contiguous_format),
        (torch.bfloat16, 3, [95], torch.channels_last),
    ],
)
def test_error_is_comparable_to_autocast(dtype, experts, batch_sizes, memory_format):
    initial, backbone = (build_backbone(experts, memory_format) for _ in range(2))
    views = [torch.randn(batch_size, 3, 32, 32, device="cuda") for batch_size in batch_sizes]
    assert supports_fused_kernels(backbone, 32, torch.device("cuda"), dtype)
    assert_error_within_bound(run_step(backbone, FusedResNet32Forward(backbone, dtype), views), initial, views, dtype)


def test_graphs_of_concurrent_jobs_replay_on_new_inputs():
    initial, jobs = build_backbone(), []
    for _ in range(3):
        backbone, stream, graph = copy.deepcopy(initial), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        forward = FusedResNet32Forward(backbone, torch.bfloat16)
        views = [torch.randn(128, 3, 32, 32, device="cuda") for _ in range(2)]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run_step(backbone, forward, views)
        with torch.cuda.graph(graph, stream=stream):
            results = run_step(backbone, forward, views)
        jobs.append((backbone, stream, graph, views, results))

    for _ in range(20):
        for backbone, stream, graph, views, _ in jobs:
            with torch.cuda.stream(stream):
                backbone.load_state_dict(initial.state_dict())
                for view in views:
                    view.normal_()
                graph.replay()
    torch.cuda.synchronize()
    for _, _, _, views, results in jobs:
        assert_error_within_bound(results, initial, views, torch.bfloat16)


def test_grad_scaler_detects_float16_overflow():
    backbone, scaler = build_backbone(), torch.amp.GradScaler(init_scale=2.0**14)
    optimizer, initial_parameters = torch.optim.SGD(backbone.parameters(), 0.1), concatenate(backbone.parameters())
    maps = FusedResNet32Forward(backbone, torch.float16)(torch.randn(128, 3, 32, 32, device="cuda"))
    scaler.scale(maps.float().sum()).backward()  # 2**14 is finite in float16, so the overflow is inside the kernels
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**13
    assert torch.equal(concatenate(backbone.parameters()), initial_parameters)


def test_partial_batch_reuses_the_compiled_kernels(monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    backbone, compilations = build_backbone(), []
    forward = FusedResNet32Forward(backbone, torch.bfloat16)
    run_step(backbone, forward, [torch.randn(128, 3, 32, 32, device="cuda")])
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compilations.append(details["repr"]))
    run_step(backbone, forward, [torch.randn(batch_size, 3, 32, 32, device="cuda") for batch_size in (1, 37)])
    assert compilations == []
