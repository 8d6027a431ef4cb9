"""Pretrained weights from files, directories and the hub's cache, and the preprocessing that they bring."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import (
    CodeExecutionPayload,
    assert_same_weights,
    compose_config,
    create_image_directory,
    get_error_message,
    invoke_cli,
    run_cli,
    train_with_cli,
)

from cmo_bench.build import build_model
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.identity import build_recipe
from cmo_bench.jobs import make_job, read_dataset
from cmo_bench.methods import Supervised

DATASET_OVERRIDES = ("dataset=folder", "dataset.root=photos")
TRAINING_OVERRIDES = (
    *DATASET_OVERRIDES,
    "transform.size=32",
    "trainer.epochs=2",
    "trainer.workers=0",
    "trainer.device=cpu",
)
MODEL_ARGS = {"channels": [16, 16, 24, 24]}


@pytest.fixture(autouse=True)
def use_offline_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))


def save_repository(directory):
    network = timm.create_model("test_resnet", num_classes=5, **MODEL_ARGS)
    preprocessing = {"input_size": [3, 48, 48], "crop_pct": 0.9, "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5]}
    config = {"architecture": "test_resnet", "model_args": MODEL_ARGS, "pretrained_cfg": preprocessing}
    Path(directory).mkdir(parents=True)
    Path(directory, "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), Path(directory, "model.safetensors"))
    return network.eval()


def save_hub_repository():
    repository, commit = Path("hub/models--me--net"), "a" * 40
    network = save_repository(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return network


@pytest.mark.parametrize("name", ["local-dir:my net", "my net/model.safetensors", "hf-hub:me/net"])
def test_repository_provides_architecture_weights_and_preprocessing(name):
    network = save_hub_repository() if name.startswith("hf-hub") else save_repository("my net")
    config, images = compose_config(*DATASET_OVERRIDES, f"model.name={name}"), torch.rand(2, 3, 48, 48)
    assert (config.transform.size, config.transform.crop_fraction) == (48, 0.9)
    normalized = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    expected = network.forward_head(network.forward_features(normalized), pre_logits=True)
    torch.testing.assert_close(build_model(config, 2).eval().extract_features(images)[0], expected)


def test_weights_file_is_hashed_by_content_and_named_by_stem():
    state = timm.create_model("test_vit").state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "test_vit.pth")
    shutil.copy("test_vit.pth", "copy.pt")
    config = compose_config("model=timm", "model.name=test_vit.pth")
    assert torch.equal(build_model(config, 2).backbone.network.cls_token, state["cls_token"])
    overrides = ("model=timm", "model.name=test_vit", "model.weights=copy.pt")
    assert build_recipe(compose_config(*overrides)) == build_recipe(config)
    torch.save(timm.create_model("test_vit").state_dict(), "copy.pt")
    assert build_recipe(compose_config(*overrides)) != build_recipe(config)


def test_multilayer_classifier_weights_are_discarded():
    network = timm.create_model("levit_128s")
    torch.save(network.state_dict(), "levit_128s.pth")
    model = build_model(compose_config(*DATASET_OVERRIDES, "model.name=levit_128s.pth"), 2)
    torch.testing.assert_close(model.backbone.network.stem.state_dict(), network.stem.state_dict())


def test_torchvision_resnet_loads_weights_file():
    network = torchvision.models.resnet18(num_classes=3)
    torch.save(network.state_dict(), "net.pth")
    model = build_model(compose_config("model=resnet18", "model.weights=net.pth"), 2)
    assert torch.equal(model.backbone.branches[0].layer4[1].conv2.weight, network.layer4[1].conv2.weight)


def test_invalid_weights_raise():
    state = timm.create_model("test_resnet").state_dict()
    torch.save({key: value for key, value in state.items() if "layer4" not in key}, "partial.pth")
    torch.save({"state_dict": CodeExecutionPayload("executed")}, "code.pth")
    overrides = ("dataset=digitslt", "model=timm", "model.name=test_resnet")
    assert "do not fit test_resnet" in get_error_message(*overrides, "model.weights=partial.pth")
    assert "do not fit resnet18" in get_error_message("dataset=digitslt", "model=resnet18", "model.weights=partial.pth")
    assert "model.name=resnet50 model.weights=" in get_error_message(*overrides, "model.name=partial.pth")
    assert "no weights file" in get_error_message(*overrides, "model.weights=absent.pth")
    assert "Python objects" in get_error_message(*overrides, "model.weights=code.pth")
    assert not Path("executed").exists()


@pytest.mark.parametrize("name", ["hf-hub:me/net", "local-dir:net", "test_resnet.r160_in1k"])
def test_run_resumes_and_predicts_without_pretrained_weights(name, monkeypatch):
    create_image_directory("photos", {"cat": 8, "dog": 6})
    save_hub_repository()
    save_repository("net")
    shutil.copytree("hub/models--me--net", "hub/models--timm--test_resnet.r160_in1k")
    cached_file = next(Path("hub").glob("models--timm*/snapshots/*/model.safetensors"))
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), cached_file)
    overrides = (*TRAINING_OVERRIDES, f"model.name={name}")
    expected = train_with_cli(*overrides, "out=uninterrupted")
    forward = Supervised.forward

    def interrupt_after_checkpoint(*arguments):
        if any(Path("runs").rglob("checkpoint.pt")):
            raise KeyboardInterrupt
        return forward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Supervised, "forward", interrupt_after_checkpoint)
        assert invoke_cli(*overrides).exit_status != 0
    for directory in ("hub", "net", ".cache"):
        shutil.rmtree(directory)
    resumed_run = train_with_cli(*overrides)
    assert_same_weights(resumed_run, expected)
    assert "0.jpg" in run_cli("predict", resumed_run, "photos/cat/0.jpg").stdout


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.name=test_resnet.r160_in1k", (160, 0.95, "bilinear")),
        ("model.name=resnet18.a1_in1k", (224, 0.95, "bicubic")),
        ("model.name=resnet50.tv_in1k", (224, 0.875, "bilinear")),
        ("model.name=vit_small_patch14_dinov2.lvd142m", (224, 1.0, "bicubic")),
        ("model.name=test_resnet transform.size=224 transform.interpolation=lanczos", (224, 0.95, "lanczos")),
        ("model.name=test_resnet model.pretrained=false", (224, 0.875, "bilinear")),
        ("model.name=test_resnet model.pretrained=true model=timm dataset=imagenetlt", (224, None, None)),
    ],
)
def test_preprocessing_defaults_to_pretrained_config(overrides, expected):
    transform = compose_config(*DATASET_OVERRIDES, *overrides.split()).transform
    assert (transform.size, transform.crop_fraction, transform.interpolation) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"), [((), []), (("transform.interpolation=bilinear",), ["transform.interpolation"])]
)
def test_preprocessing_of_backbone_is_not_a_departure(overrides, expected):
    create_image_directory(Path("photos"), {"cat": 5, "dog": 5})
    config = compose_config(*DATASET_OVERRIDES, *overrides)
    assert make_job(config, read_dataset(config.dataset), ConfigComposer(None)).metadata.departures == expected


def test_cached_preprocessing_needs_no_torch():
    overrides = [*DATASET_OVERRIDES, "--cfg", "job"]
    expected = run_cli(*overrides).stdout
    script = f"import sys; from cmo_bench.cli import main; main({overrides}); assert 'torch' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == expected


def test_torchvision_weights_version_is_pinned_and_hashed():
    assert build_recipe(compose_config(*DATASET_OVERRIDES, "model=resnet18"))["model.weights"] == "IMAGENET1K_V1"
    assert build_recipe(compose_config(*DATASET_OVERRIDES, "model=resnet50"))["model.weights"] == "IMAGENET1K_V2"
    benchmark_overrides = ("dataset=imagenetlt", "model.pretrained=true")
    assert "model.weights" not in build_recipe(compose_config("dataset=imagenetlt")) | build_recipe(
        compose_config(*benchmark_overrides)
    )
    assert (
        build_recipe(compose_config(*benchmark_overrides, "model.weights=IMAGENET1K_V1"))["model.weights"]
        == "IMAGENET1K_V1"
    )
    assert "has no model.weights" in get_error_message(
        "dataset=digitslt", "model=resnet18", "model.weights=IMAGENET1K_V2"
    )
