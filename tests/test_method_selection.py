"""The default method and recipe of custom datasets, experiment=lift, and the device mps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import DIGITS_ARGV, TINY_ARGV, compose_config, create_image_directory, get_error_message, run_cli
from torch.nn import functional as F

from cmo_bench import build
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.identity import build_recipe, flatten_config, format_method_name
from cmo_bench.probing.cross_validation import LabeledFeatures

FOLDER_ARGV = ("dataset=folder", "dataset.root=photos")
PROBE_SETTINGS = {"method": "probe", "model.head": "normalized", "augmentation": "none", "trainer.epochs": 0}
SGD_SETTINGS = {
    "method": "supervised",
    "method.head_init": None,
    "model.head": "linear",
    "loss": "ce",
    "optimizer": "sgd",
    "optimizer.lr": 0.08,
    "optimizer.parameter_groups": [],
}
FINE_TUNING_SETTINGS = {
    "method": "supervised",
    "method.head_init": "probe",
    "method.freeze_batch_norm": True,
    "model.head": "normalized",
    "model.name": "resnet18.a1_in1k",
    "loss": "bsce",
    "optimizer": "adamw",
}


def assert_settings(config, expected):
    settings = flatten_config(config.to_dict())
    assert {key: settings.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", PROBE_SETTINGS | {"model.name": "convnext_tiny.fb_in22k"}),
        ("model=resnet50 trainer.precision=float32", PROBE_SETTINGS),
        ("model=tiny", PROBE_SETTINGS),
        ("method=supervised", FINE_TUNING_SETTINGS),
        ("augmentation=none", FINE_TUNING_SETTINGS | {"augmentation": "none"}),
        ("transform.flip=false", FINE_TUNING_SETTINGS),
        ("experiment=quick", FINE_TUNING_SETTINGS | {"trainer.epochs": 20}),
        ("optimizer=adamw optimizer.lr=0.5", FINE_TUNING_SETTINGS | {"optimizer.lr": 0.5}),
        ("reweight=drw", FINE_TUNING_SETTINGS | {"loss": "ce"}),
        ("loss=ldam", {"model.head": "cosine", "optimizer": "adamw"}),
        ("optimizer.lr=0.5", SGD_SETTINGS | {"optimizer.lr": 0.5}),
        ("optimizer=sgd", SGD_SETTINGS),
        ("experiment=fast", SGD_SETTINGS | {"loss": "bsce"}),
        ("model.pretrained=false", SGD_SETTINGS),
        ("model=resnet32", SGD_SETTINGS),
        ("model=tiny method=supervised", SGD_SETTINGS),
    ],
)
def test_overrides_select_the_recipe(overrides, expected):
    assert_settings(compose_config(*FOLDER_ARGV, *overrides.split()), expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("seed: 3", PROBE_SETTINGS),
        ("loss: ce", FINE_TUNING_SETTINGS | {"loss": "ce"}),
        ("defaults: [quick]", FINE_TUNING_SETTINGS | {"trainer.epochs": 20}),
        ("optimizer.momentum: 0.9", SGD_SETTINGS),
    ],
)
def test_custom_yaml_selects_the_recipe(content, expected):
    Path("custom/experiment").mkdir(parents=True)
    Path("custom/experiment/mine.yaml").write_text(content)
    overrides = {"dataset": "folder", "dataset.root": "photos", "experiment": "mine"}
    assert_settings(ConfigComposer(Path("custom"))(overrides), expected)


@pytest.mark.parametrize("name", ["bcl", "proco", "glmc"])
def test_builtin_methods_fine_tune_from_the_probe(name):
    expected = {key: FINE_TUNING_SETTINGS[key] for key in ("method.head_init", "method.freeze_batch_norm", "optimizer")}
    assert_settings(compose_config(*FOLDER_ARGV, f"method={name}"), expected)

    options = ("method.head_init=probe", "method.freeze_batch_norm=true")
    config = compose_config("model=tiny", "model.norm=true", f"method={name}", *options)
    model, labels = build.build_model(config, 2), torch.arange(12) % 2
    method = build.build_method(config, np.array([6, 6]), model, torch.float32)
    split = LabeledFeatures(F.one_hot(labels, model.feature_count).float()[None], labels)
    with torch.no_grad():
        method.initialize_model({"train": split}.get, seed=0)
    method.start_epoch(0)
    for head in (model.head, getattr(method, "auxiliary_head", model.head)):
        assert F.cross_entropy(head(split.features)[0], labels) < 0.3
    assert [path for path, module in method.named_modules() if not module.training] == ["model.backbone.1"]


def test_invalid_head_init_raises_error():
    assert "method.head_init cannot be 'prob'" in get_error_message(*DIGITS_ARGV, "method=bcl", "method.head_init=prob")


def test_factor_table_without_imbalance_factor_is_named():
    message = get_error_message(*FOLDER_ARGV, "optimizer.lr={by_imbalance_factor:{100:0.1}}")
    assert "optimizer.lr is a by_imbalance_factor table" in message


def test_probe_ignores_stepwise_settings():
    create_image_directory("photos", {"a": 6, "b": 6})
    argv = (*FOLDER_ARGV, *TINY_ARGV, "transform.size=16", "trainer.workers=0")
    default_result = run_cli(*argv)
    assert default_result.stderr.splitlines()[0] == "method=probe, model=tiny"
    assert "model=tiny stay frozen" in default_result.stderr
    result = run_cli(*argv, "method=probe", "loss=ldam", "trainer.epochs=3", "transform=strong")
    assert "loss, trainer.epochs, transform have no effect with method=probe" in result.stderr
    assert result.stdout == default_result.stdout


def test_each_job_of_a_sweep_selects_its_method():
    create_image_directory("photos", {"a": 6, "b": 6})
    argv = (*FOLDER_ARGV, *TINY_ARGV, "transform.size=8", "trainer.workers=0")
    assert run_cli("-m", *argv, "experiment=null,quick").stderr.splitlines()[:2] == [
        "method=probe, model=tiny",
        "method=supervised, model=tiny (supervised because experiment=quick is set)",
    ]


def test_only_the_probe_accepts_zero_epochs():
    assert "trainer.epochs must be at least 1" in get_error_message(*FOLDER_ARGV, "trainer.epochs=0")


def test_probe_on_a_benchmark():
    expected = PROBE_SETTINGS | {"model.pretrained": True, "transform.size": 224}
    assert_settings(compose_config("method=probe"), expected | {"model.name": "convnext_tiny.fb_in22k"})
    plan = run_cli("plan", "dataset=digitslt", "method=probe", *TINY_ARGV).stdout
    assert "frozen backbone" in plan
    assert "epoch" not in plan


@pytest.mark.parametrize(
    ("dataset", "epochs", "batch_size"),
    [
        ("folder", 10, 32),
        ("cifar100lt", 10, 128),
        ("digitslt", 10, 128),
        ("imagenetlt", 10, 128),
        ("inat2018", 20, 128),
    ],
)
def test_lift_recipe(dataset, epochs, batch_size):
    config = compose_config(f"dataset={dataset}", "dataset.root=photos", "experiment=lift")
    expected = {"trainer.epochs": epochs, "trainer.batch_size": batch_size, "optimizer.lr": 0.01, "transform.size": 224}
    assert_settings(config, expected | {"model.pretrained": True, "optimizer.parameter_groups": []})
    assert format_method_name(build_recipe(config)).startswith("lift-bsce-vit_small_patch14_dinov2")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has the device")
def test_unavailable_mps_is_an_error():
    assert "mps is not available" in get_error_message(*DIGITS_ARGV, "trainer.device=mps")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("method=supervised", "none"),
        ("augmentation=cmo", "cmo"),
        ("augmentation.prob=1", "cmo"),
        ("sampler.r=2", "cmo"),
    ],
)
def test_fine_tuning_mixes_only_on_request(override, expected):
    assert_settings(compose_config(*FOLDER_ARGV, override), FINE_TUNING_SETTINGS | {"augmentation": expected})
