"""The fast path on a GPU. CMO_BENCH_CPU_DRY_RUN=1 runs the same tests on the CPU, to check the tests themselves."""

import dataclasses
import gc
import json
import os
from pathlib import Path

import pytest
import torch
from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    compose_config,
    create_image_directory,
    invoke_cli,
    read_csv,
    read_result,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)

from cmo_bench import build
from cmo_bench.config.groups import list_group_options
from cmo_bench.engine.trainer import Trainer
from cmo_bench.jobs import read_dataset

DEVICE = "cpu" if os.environ.get("CMO_BENCH_CPU_DRY_RUN") else "cuda"
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no GPU")]
requires_cuda_graphs = pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has no CUDA graphs")

# Five equal batches, so that each test compiles one shape.
ON_DEVICE = (f"trainer.device={DEVICE}", "trainer.kernels=torch", "trainer.batch_size=81")
FAST = (*ON_DEVICE, "trainer.compile=true", f"trainer.precision={'auto' if DEVICE == 'cuda' else 'bfloat16'}")
EAGER = (*ON_DEVICE, "trainer.compile=false", "trainer.precision=float32")


def interrupt_at_epoch(monkeypatch, argv, epoch):
    train_epoch = Trainer.train_epoch

    def raise_interrupt(trainer, current, on_step):
        if current == epoch:
            raise KeyboardInterrupt
        return train_epoch(trainer, current, on_step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", raise_interrupt)
        assert invoke_cli(*argv).exit_status == 130


@pytest.mark.parametrize("loss", list_group_options("loss"))
def test_compiled_mixed_precision_agrees_with_eager_float32(loss):
    def compute_losses_and_update(argv):
        config = compose_config(
            "dataset=digitslt",
            "model=tiny",
            "model.norm=true",
            f"loss={loss}",
            "reweight=drw",
            "trainer.epochs=5",
            *argv,
        )
        dataset = read_dataset(config.dataset)
        trainer = build.build_trainer(config, dataset, build.build_runtime(config, dataset))
        before = trainer.model.head.weight.detach().clone()
        losses = [trainer.train_epoch(epoch)["loss"] for epoch in range(5)]
        trainer.close()
        return losses, (trainer.model.head.weight - before).flatten()

    (actual_losses, actual_update), (expected_losses, expected_update) = (
        compute_losses_and_update(FAST),
        compute_losses_and_update(EAGER),
    )
    assert actual_losses == pytest.approx(expected_losses, rel=0.05)
    assert torch.cosine_similarity(actual_update, expected_update, 0) > 0.98


TRAINED_METHODS = [name for name in list_group_options("method") if name not in ("probe", "supervised")]
CUDA_GRAPH_OVERRIDES = [
    *(f"loss={loss}" for loss in list_group_options("loss")),
    *(f"augmentation={name}" for name in ("none", "remix", "cutout", "cmo_blur", "cmo_jitter")),
    "optimizer.muon_lr=0.04",
    "optimizer=adamw",
    "optimizer.sam_radius=0.05",
    *(f"method={name}" for name in TRAINED_METHODS),
    "trainer.precision=float16",
    "model.dropout=0.3",
]


@requires_cuda_graphs
@pytest.mark.parametrize("override", CUDA_GRAPH_OVERRIDES)
def test_cuda_graph_step_matches_uncaptured_step(override):
    """Over a short last batch, a falling rate, and the starts of mixing, re-weighting and IB."""
    config = compose_config(
        "dataset=digitslt", "model=tiny", "model.norm=true", "reweight=drw", "trainer.epochs=6", override
    )

    def compute_losses_and_weights(use_cuda_graph):
        dataset = read_dataset(config.dataset)
        runtime = dataclasses.replace(build.build_runtime(config, dataset), use_cuda_graph=use_cuda_graph)
        with runtime.activate(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            trainer = build.build_trainer(config, dataset, runtime)
            losses = [trainer.train_epoch(epoch)["loss"] for epoch in range(6)]
        assert not use_cuda_graph or len(trainer.executor.graphs) == (1 if config.trainer.drop_last else 2)
        trainer.close()
        return losses, trainer.model.state_dict()

    torch.testing.assert_close(compute_losses_and_weights(True), compute_losses_and_weights(False))


@requires_cuda_graphs
@pytest.mark.parametrize("override", [*(f"method={name}" for name in TRAINED_METHODS), "optimizer.sam_radius=0.05"])
def test_method_learns_on_triton_kernels(override):
    result = read_result(train_with_cli("dataset=digitslt", "trainer.kernels=triton", override))
    assert (result["environment"]["kernels"], result["environment"]["replayed"]) == ("triton", True)
    assert result["validation"]["macro"] > 70


@requires_cuda_graphs
@pytest.mark.parametrize("argv", [("loss=bsce,ride",), ("loss=ce,bsce", "trainer.compile=true")])
def test_interleaved_jobs_match_sequential_jobs(argv):
    argv = (
        "-m",
        "dataset=digitslt",
        "trainer.epochs=5",
        "trainer.device=cuda:0",
        "trainer.kernels=torch",
        "seed=0,1",
        *argv,
    )
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert "share cuda:0" in run_cli(*argv, "out=shared", "--jobs", "3").stderr
        run_cli(*argv, "out=alone")
    directories = [path.parent for path in Path("shared").rglob("result.json")]
    assert len(directories) == 4
    for directory in directories:
        assert_same_weights(directory, Path("alone", *directory.parts[1:]))


@requires_cuda_graphs
def test_custom_code_disables_cuda_graph():
    assert not read_result(train_with_cli(*DIGITS_ARGV, *ON_DEVICE))["environment"]["replayed"]


def test_cuda_graph_run_supports_resume_and_inference(monkeypatch):
    argv = ("dataset=digitslt", "trainer.epochs=12", "trainer.kernels=torch", f"trainer.device={DEVICE}")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        uninterrupted_run = train_with_cli(*argv, "out=unbroken")
        interrupt_at_epoch(monkeypatch, argv, epoch=5)
        directory = train_with_cli(*argv)
    assert_same_weights(uninterrupted_run, directory)
    assert read_result(directory)["environment"]["replayed"] == (DEVICE == "cuda")
    assert (
        read_result(train_with_cli("experiment=crt", f"source={directory}", f"trainer.device={DEVICE}"))["test"][
            "macro"
        ]
        > 40
    )
    photos = create_image_directory("photos", {"a": 3})
    on_device, on_cpu = (
        read_csv(run_cli("predict", directory, photos, "--device", name).stdout) for name in (DEVICE, "cpu")
    )
    assert [row["label"] for row in on_device] == [row["label"] for row in on_cpu]
    assert f"{read_result(directory)['test']['macro']:.2f}" in run_cli("evaluate", directory, "--device", DEVICE).stdout
    run_cli("cam", directory, "--images", photos / "a" / "0.jpg", "--output", "cam.png", "--device", DEVICE)
    assert Path("cam.png").stat().st_size


def test_compiled_ride_matches_eager_with_partial_batch():
    def compute_losses(argv):
        directory = train_with_cli(
            "dataset=digitslt", "loss=ride", "trainer.epochs=3", "optimizer.lr=0.001", *argv, "trainer.batch_size=128"
        )
        return [float(row["loss"]) for row in read_csv((directory / "metrics.csv").read_text())]

    assert compute_losses(FAST) == pytest.approx(compute_losses(EAGER), rel=0.05)


def test_compiled_resume_matches_uninterrupted_run(monkeypatch):
    argv = (*DIGITS_ARGV, *FAST, "model.norm=true", "trainer.epochs=4")
    uninterrupted_run = train_with_cli(*argv, "out=unbroken")
    interrupt_at_epoch(monkeypatch, argv, epoch=2)
    assert "Resuming at epoch 2" in run_cli(*argv).stderr
    assert_same_weights(uninterrupted_run, train_with_cli(*argv), tolerance=0.01)
    cpu_result = json.loads(run_cli("evaluate", uninterrupted_run, "--trust", "--device", "cpu", "--json").stdout)
    assert cpu_result["test"]["macro"] == pytest.approx(read_result(uninterrupted_run)["test"]["macro"], abs=1)


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_compiled_ranks_agree_with_one_eager_rank():
    same = ("optimizer.lr=0.01",)
    assert_same_weights(
        run_with_torchrun(2, *DIGITS_ARGV, *FAST, *same), train_with_cli(*DIGITS_ARGV, *EAGER, *same), tolerance=0.01
    )


@pytest.mark.parametrize("argv", [(*DIGITS_ARGV, *FAST), ("dataset=digitslt", "trainer.epochs=2", *ON_DEVICE)])
def test_sweep_does_not_leak_device_memory(argv):
    def measure_allocated_bytes(seeds):
        run_cli("-m", *argv, f"seed={seeds}")
        gc.collect()
        if DEVICE == "cuda":
            return torch.cuda.memory_allocated()
        return sum(value.nbytes for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))

    first = measure_allocated_bytes("0")
    assert measure_allocated_bytes("1,2,3") < first + 200_000  # one job's images take three times that


def test_file_source_matches_on_cuda_and_cpu():
    create_image_directory("photos", {"a": 20, "b": 6})
    argv = ("dataset=folder", "dataset.root=photos", *FILES_ARGV, "transform.jitter=0.4", "trainer.workers=2", *EAGER)
    argv = (*argv, "trainer.batch_size=8", "trainer.epochs=3")
    assert_same_weights(train_with_cli(*argv), train_with_cli(*argv, "trainer.device=cpu", "out=cpu"), tolerance=0.01)


def test_cuda_graph_matches_eager_on_files():
    create_image_directory("photos", {"a": 20, "b": 6})
    argv = ("dataset=folder", "dataset.root=photos", "model=resnet18", "model.pretrained=false", "transform.size=64")
    argv = (*argv, "trainer.batch_size=8", "trainer.epochs=4", "trainer.workers=2", f"trainer.device={DEVICE}")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        graph_run, eager_run = train_with_cli(*argv), train_with_cli(*argv, "trainer.compile=false", "out=plain")
    assert_same_weights(graph_run, eager_run)
    assert read_result(graph_run)["environment"]["replayed"] == (DEVICE == "cuda")


def test_strong_transform_with_muon_learns():
    argv = ("dataset=digitslt", "experiment=fast", "transform=strong", "trainer.epochs=15", "trainer.compile=false")
    assert read_result(train_with_cli(*argv, f"trainer.device={DEVICE}"))["test"]["macro"] > 50


@requires_cuda_graphs
@pytest.mark.parametrize(
    "argv",
    [
        ("loss=bsce",),
        ("loss=ride", "trainer.precision=float16"),
        ("--config-dir", PROJECT_DIRECTORY / "examples/own_method", "method=consistency"),
    ],
    ids=["bsce", "ride", "two views"],
)
def test_triton_kernels_train_like_torch_under_the_same_hash(argv):
    argv = ("dataset=digitslt", "trainer.epochs=4", "optimizer.lr=0.002", *argv)
    run_directories = [train_with_cli(*argv, f"trainer.kernels={name}", f"out={name}") for name in ("triton", "torch")]
    assert [read_result(path)["environment"]["kernels"] for path in run_directories] == ["triton", "torch"]
    assert run_directories[0].parent.name == run_directories[1].parent.name
    actual, expected = (
        [float(row["loss"]) for row in read_csv((path / "metrics.csv").read_text())] for path in run_directories
    )
    assert actual == pytest.approx(expected, rel=0.05)


@requires_cuda_graphs
def test_interleaved_jobs_learn_on_triton_kernels():
    argv = (
        "-m",
        "dataset=digitslt",
        "trainer.epochs=15",
        "trainer.device=cuda:0",
        "trainer.kernels=triton",
        "seed=0,1,2",
    )
    assert run_cli(*argv, "seed=0,1,2", "--jobs", "3").stderr.count("Triton kernels, CUDA graph") == 3
    assert min(read_result(path.parent)["test"]["macro"] for path in Path("runs").rglob("result.json")) > 60
