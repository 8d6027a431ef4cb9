"""Custom components and the method and optimizer groups: composition, identity, construction and import."""

import importlib
import os
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from cmo_bench.config.components import COMPONENT_GROUPS, add_import_path, build_component, get_component
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.config.diagnostics import collect_config_warnings
from cmo_bench.config.identity import build_recipe, format_method_name
from cmo_bench.config.overrides import expand_overrides
from cmo_bench.config.schema import Config, ParameterGroupConfig
from cmo_bench.config.source_code import read_custom_modules, read_custom_yaml
from cmo_bench.errors import UserError

PLUGIN_SOURCE = """\
class Plugin:
    def __init__(self, temperature: float, method: str = "", bounds: tuple[int, int] | None = (0, 1), lr=None):
        self.temperature, self.method, self.bounds, self.lr = temperature, method, bounds, lr
"""
MINIMAL_YAML = "_target_: plugin.Plugin\ntemperature: 2\nmethod: mean\n"


@pytest.fixture(autouse=True)
def add_config_directory(tmp_path):
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom/plugin.py").write_text(PLUGIN_SOURCE)
    with add_import_path(tmp_path / "custom"):
        yield


def write_option(group, text=MINIMAL_YAML):
    Path("custom", group).mkdir(exist_ok=True)
    Path("custom", group, "mine.yaml").write_text(text)
    return f"{group}=mine"


def compose_config(*overrides):
    return ConfigComposer(Path("custom"))(expand_overrides(overrides)[0])


@pytest.mark.parametrize("group", COMPONENT_GROUPS)
def test_minimal_yaml_is_overridden_hashed_stored_and_copied(group):
    selection = (write_option(group), "model.pretrained=false" if group == "dataset" else "seed=0")
    config = compose_config(*selection, f"{group}.temperature=3")
    arguments = get_component(config, group).arguments
    assert (arguments["temperature"], arguments["method"]) == (3, "mean")
    assert Config.from_dict(config.to_dict()) == config
    assert {*read_custom_modules(config), *read_custom_yaml(config, Path("custom"))} == {
        "plugin.py",
        f"{group}/mine.yaml",
    }
    recipe = build_recipe(config)
    assert recipe[f"{group}.temperature"] == 3
    Path("custom/plugin.py").write_text(PLUGIN_SOURCE + "EDITED = True\n")
    assert {key for key, value in build_recipe(config).items() if recipe[key] != value} == {f"{group}.code"}


def test_custom_augmentation_defaults_to_cmo_sampling_and_window():
    option = write_option("augmentation")
    actual, expected = (compose_config(item, "experiment=quick").augmentation for item in (option, "augmentation=cmo"))
    for name in ("background", "foreground", "prob", "start", "stop"):
        assert getattr(actual, name) == getattr(expected, name)
    assert actual.alpha is None
    write_option("augmentation", "defaults: [mixup]\n" + MINIMAL_YAML)
    assert compose_config(option).augmentation.foreground == "permuted"


def test_settings_of_custom_component_are_never_dropped_from_recipe():
    option = write_option("transform", MINIMAL_YAML + "bounds: null")
    recipe = build_recipe(compose_config(option, "model=resnet18", "model.pretrained=true", "transform.jitter=0.2"))
    assert {"transform.mean", "transform.std", "transform.jitter", "transform.bounds"} <= recipe.keys()
    config = compose_config(write_option("sampler"), "augmentation=none")
    assert build_recipe(config)["sampler"] == "mine"
    assert "sampler has no effect with augmentation=none" in next(collect_config_warnings({}, config))


def test_custom_optimizer_gets_lr_but_not_momentum_of_recipe():
    option = write_option("optimizer")
    component = get_component(compose_config(option, "dataset=digitslt", "optimizer.bounds=[2,3]"), "optimizer")
    assert vars(build_component(component, object, unused=1)) == {
        "temperature": 2,
        "method": "mean",
        "bounds": (2, 3),
        "lr": 0.05,
    }
    assert "momentum" not in {**component.settings, **component.arguments}
    assert get_component(compose_config(option, "optimizer.momentum=0.5"), "optimizer").arguments["momentum"] == 0.5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sampler.temperatur=1", "Did you mean sampler.temperature?"),
        ("sampler.temperature=hot", "sampler.temperature must be a finite number"),
        ("sampler.bounds=[1,2,3]", "sampler.bounds must have 2 values"),
        ("sampler._target_=plugin.Absent", "Cannot import plugin.Absent"),
    ],
)
def test_invalid_component_argument_raises(override, message):
    component = get_component(compose_config(write_option("sampler"), override), "sampler")
    with pytest.raises(UserError, match=message):
        build_component(component, object)


def test_method_yaml_selects_options_and_sets_recipe():
    text = "method:\n  _target_: plugin.Plugin\nloss: bsce\noptimizer: adamw\ntrainer.epochs: 7\n"
    config = compose_config(write_option("method", text))
    assert (config.loss["kind"], config.optimizer.lr, config.trainer.epochs) == ("bsce", 1e-3, 7)
    assert format_method_name(build_recipe(config)) == "mine-bsce-cmo-resnet32-adamw-if100-7ep"
    assert compose_config("method=mine", "experiment=quick").trainer.epochs == 20


def test_adamw_replaces_dataset_lr_and_ignores_sgd_settings():
    config = compose_config("optimizer=adamw", "dataset=digitslt")
    assert (config.optimizer.lr, config.optimizer.weight_decay) == (1e-3, 0.05)
    assert compose_config("optimizer=adamw", "experiment=fast").optimizer.weight_decay == 1e-3
    for kind, key, value in (("adamw", "optimizer.momentum", 0.5), ("sgd", "optimizer.betas", [0.8, 0.9])):
        overrides = {"optimizer": kind, key: value}
        config = ConfigComposer()(overrides)
        assert build_recipe(config) == build_recipe(compose_config(f"optimizer={kind}"))
        assert f"{key} has no effect with optimizer={kind}" in next(collect_config_warnings(overrides, config))


def test_parameter_groups_are_parsed_validated_and_hashed():
    config = compose_config("optimizer.parameter_groups=[{pattern:model.backbone.*,lr_scale:0.1}]")
    assert config.optimizer.parameter_groups == [ParameterGroupConfig(pattern="model.backbone.*", lr_scale=0.1)]
    assert build_recipe(config).keys() - build_recipe(compose_config()).keys() == {"optimizer.parameter_groups"}
    with pytest.raises(UserError, match=r"Did you mean optimizer\.parameter_groups\.lr_scale"):
        compose_config("optimizer.parameter_groups=[{pattern:a,lr_scal:1}]")


def test_python_values_are_accepted_as_overrides():
    overrides = {"out": Path("a"), "schedule.milestones": (0.5, np.float64(0.75)), "seed": np.int64(3)}
    assert ConfigComposer()(overrides) == compose_config("out=a", "schedule.milestones=[0.5,0.75]", "seed=3")


def test_edited_and_added_yaml_files_are_read_again():
    option = write_option("experiment", "trainer.epochs: 7")
    assert compose_config(option).trainer.epochs == 7
    write_option("experiment", "trainer.epochs: 8")
    assert compose_config(option).trainer.epochs == 8
    Path("custom/by_experiment").mkdir()
    Path("custom/by_experiment/cifar100lt_mine.yaml").write_text("trainer.epochs: 9")
    assert compose_config(option).trainer.epochs == 9


def test_composition_preserves_hydra_state_of_caller(tmp_path):
    Path("config.yaml").write_text("name: caller")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        OmegaConf.register_new_resolver("python_version", lambda: "caller", replace=True)
        singletons, caller_hydra = dict(Singleton._instances), GlobalHydra.instance().hydra
        assert compose_config(write_option("experiment", "trainer.epochs: 7")).trainer.epochs == 7
        assert (Singleton._instances, GlobalHydra.instance().hydra) == (singletons, caller_hydra)
        assert str(hydra.version.getbase()) == "1.2"
        assert OmegaConf.create({"version": "${python_version:}"}).version == "caller"
        assert hydra.compose("config").name == "caller"


def test_add_import_path_reloads_edited_modules_and_restores_state():
    path, original_import_path = Path("other/package/constants.py"), list(sys.path)
    path.parent.mkdir(parents=True)
    for value in (1, 2):
        path.write_text(f"VALUE = {value}")
        os.utime(path, (0, 0))  # with equal size and mtime, a .pyc file would be reused
        with add_import_path(Path("other")):
            assert value == importlib.import_module("package.constants").VALUE
        assert not {"package", "package.constants"} & sys.modules.keys()
    assert sys.path == original_import_path
