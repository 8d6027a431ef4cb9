"""YAML files in --config-dir, in the formats and encodings that editors produce."""

import sys
from pathlib import Path

import pytest
import yaml
from support import get_error_message, run_cli

HEADER = "# @package _global_\n"
EPOCHS = "trainer:\n  epochs: 7\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write_option(group, text):
    Path("custom", group).mkdir(parents=True)
    Path("custom", group, "mine.yaml").write_bytes(text.encode())
    return ("--config-dir", "custom", f"{group}=mine", "--cfg", "job")


def resolve_config(*argv):
    return yaml.safe_load(run_cli(*argv).stdout)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + EPOCHS,
        (HEADER + EPOCHS).replace("\n", "\r\n"),
        "# my recipe\n" + HEADER + EPOCHS,
        "---\n" + HEADER + EPOCHS,
        EPOCHS,
        HEADER + "trainer.epochs: 7\n",
        "defaults: [quick]\ntrainer.epochs: 7\n",
    ],
)
def test_experiment_yaml_variants_are_equivalent(text):
    assert resolve_config(*write_option("experiment", text))["trainer"]["epochs"] == 7


@pytest.mark.parametrize("text", ["loss: ldam", "loss:\n  kind: ldam", "loss.kind: ldam"])
def test_experiment_selects_option_like_override(text):
    argv = write_option("experiment", f"{HEADER}{text}\nmodel: resnet18")
    assert resolve_config(*argv) == resolve_config("loss=ldam", "model=resnet18", "--cfg", "job") | {
        "experiment": "mine"
    }
    assert resolve_config(*argv, "loss=ce")["loss"] == {"kind": "ce", "_target_": "cmo_bench.losses.CrossEntropy"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff_target_: cmo_bench.losses.Focal\r\ngamma: 5e-1",
        "loss:\n  _target_: cmo_bench.losses.Focal\n  gamma: 0.5",
        "defaults: [focal]\ngamma: 0.5",
    ],
)
def test_loss_yaml_variants_are_equivalent(text):
    expected = {"kind": "mine", "_target_": "cmo_bench.losses.Focal", "gamma": 0.5}
    assert resolve_config(*write_option("loss", text))["loss"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainr:\n  epochs: 7", "Did you mean trainer?"),
        ("trainer.epoch: 7", "Did you mean trainer.epochs?"),
        ("recipe:\n  mix_strat: 0.1", "Did you mean recipe.mix_start?"),
        ("loss: bsc", "Did you mean bsce?"),
        ("loss:", "must hold indented keys"),
        ("", "must hold keys and values"),
        ("- trainer", "must hold keys and values"),
        ("experiment: quick", "defaults: [quick]"),
        ("defaults: [mine]", "Remove the cycle"),
        (EPOCHS + EPOCHS, "duplicate key"),
        (EPOCHS + "trainer.epochs: 8", "set twice"),
        ("trainer:\n\tepochs: 7", "line 2"),
        ("trainer:\n  epochs: 010", "octal"),
        ("trainer: &a\n  epochs: *a", "cyclic"),
        pytest.param("seed: " + "[" * 5000 + "]" * 5000, "limit of 20 levels", id="deep"),
        pytest.param(ALIAS_BOMB, "limit of 10,000 values", id="alias_bomb"),
    ],
)
def test_invalid_experiment_yaml_raises(text, message):
    assert message in get_error_message(*write_option("experiment", text))


def test_unused_yaml_keys_are_logged():
    command_result = run_cli(
        *write_option("experiment", "augmentation: none\nsampler.r: 2\ndataset.holdout: 0.5\n" + EPOCHS)
    )
    assert "are ignored: dataset.holdout, sampler.r." in command_result.stderr


def test_experiment_image_size_overrides_pretrained_default():
    argv = write_option("experiment", "dataset: folder\ntransform.size: 64")
    transform = resolve_config(*argv, "dataset.root=photos")["transform"]
    assert (transform["size"], transform["interpolation"]) == (64, "bicubic")
