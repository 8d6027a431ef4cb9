"""Compile for a GPU without one. test_triton_on_cpu.py runs this in a subprocess, as it replaces Triton's driver."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from cmo_bench.kernels import launches
from cmo_bench.kernels.launch_configs import MAX_SHARED_MEMORY_BYTES
from cmo_bench.kernels.layers import split_into_chains
from cmo_bench.kernels.passes import record_launches
from cmo_bench.models.resnet32 import ResNet32


@pytest.mark.parametrize(("architecture", "dtype", "channels"), [(80, torch.float16, 16), (90, torch.bfloat16, 64)])
def test_every_kernel_compiles(architecture, dtype, channels, monkeypatch):
    """Compiling takes about 0.5 s per variant, so each architecture gets the variants of one stage."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,  # Triton caches the target per device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    monkeypatch.setattr(launches, "supports_dependent_launch", lambda device: architecture >= 90)
    backbone = ResNet32().to(memory_format=torch.channels_last)
    images = torch.empty(1, 3, 32, 32, dtype=dtype, memory_format=torch.channels_last)
    recorded = record_launches(*split_into_chains(backbone), images)
    selected = [launch for launch in recorded if launch.key.channels == channels]
    assert len({launch.key.kernel_name for launch in selected}) == 5

    launches.compile_in_parallel(selected)
    for launch in selected:
        compiled = launch.compile()
        ptx = compiled.asm["ptx"]
        assert f".target sm_{architecture}" in ptx
        assert compiled.metadata.shared <= MAX_SHARED_MEMORY_BYTES, launch.key
        assert ("mma" in ptx) == (launch.key.source_channels > 0), launch.key
        assert ("griddepcontrol.wait" in ptx) == compiled.metadata.launch_pdl, launch.key
