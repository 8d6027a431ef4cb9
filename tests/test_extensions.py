"""Custom components, loaded from --config-dir and trained through the real command."""

import functools
import json
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CUSTOM_DIRECTORY,
    DIGITS_ARGV,
    FILES_ARGV,
    PROJECT_DIRECTORY,
    assert_same_weights,
    compose_config,
    create_image_directory,
    get_error_message,
    interrupt_after_first_epoch,
    load_weights,
    read_csv,
    read_result,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cmo_bench import build, load_run
from cmo_bench.config.components import add_import_path
from cmo_bench.config.compose import ConfigComposer
from cmo_bench.errors import UserError
from cmo_bench.jobs import read_dataset

EXAMPLE_OVERRIDES = {
    "method=consistency": "method.weight=5",
    "augmentation=saliency": "augmentation.max_area=0.1",
    "sampler=tail": "sampler.max_class_count=6",
    "transform=invert": "transform.probability=0.5",
    "optimizer=signum": "optimizer.step_scale=0.05",
}
COMPONENTS = ("--config-dir", "components")
ARGUMENTS = (*DIGITS_ARGV, *COMPONENTS)


@pytest.fixture(autouse=True)
def create_config_directory():
    """Merge the examples and the tests' small model into one directory."""
    for directory in (CUSTOM_DIRECTORY, *PROJECT_DIRECTORY.glob("examples/*")):
        shutil.copytree(directory, "components", dirs_exist_ok=True)


def write_component(group, source):
    """Write a module whose class `Custom` is the option `custom` of `group`."""
    imports = """
        import numpy as np, torch
        from cmo_bench.losses import CrossEntropy
        from cmo_bench.methods import Method, Supervised, ViewSpec
        from cmo_bench.mixing import Mixer
        from cmo_bench.sampling import Sampler
        from cmo_bench.transforms.base import Transform
    """
    Path(f"components/custom_{group}.py").write_text(textwrap.dedent(imports) + textwrap.dedent(source))
    Path(f"components/{group}/custom.yaml").write_text(f"_target_: custom_{group}.Custom\n")
    return f"{group}=custom"


def read_metrics(run_directory, column):
    return [float(row[column]) for row in read_csv((run_directory / "metrics.csv").read_text())]


def read_report_settings():
    return [row["settings"] for row in json.loads(run_cli("report", "runs", "--format", "json").stdout)["rows"]]


def list_stored_files(run_directory):
    return {path.relative_to(run_directory / "code").as_posix() for path in run_directory.glob("code/**/*.*")}


@pytest.mark.parametrize(("option", "override"), EXAMPLE_OVERRIDES.items())
def test_example_trains_and_its_argument_changes_the_weights(option, override):
    argv = (*ARGUMENTS, option, "model.norm=true", "trainer.epochs=6")
    run_directory = train_with_cli(*argv)
    losses = read_metrics(run_directory, "loss")
    assert losses[-1] < 0.9 * losses[0]
    assert not torch.equal(
        *(load_weights(path)["head.weight"] for path in (run_directory, train_with_cli(*argv, override)))
    )


@pytest.mark.parametrize("uses_files", [False, True])
def test_all_examples_together_resume_exactly(uses_files, monkeypatch):
    argv = (*ARGUMENTS, *EXAMPLE_OVERRIDES, "trainer.epochs=3")
    if uses_files:
        create_image_directory("photos", {"a": 12, "b": 5})
        argv = (*argv, "dataset=folder", "dataset.root=photos", *FILES_ARGV, *COMPONENTS, "trainer.epochs=3")
    interrupt_after_first_epoch(monkeypatch, *argv)
    assert "Resuming at epoch 1" in run_cli(*argv).stderr
    assert_same_weights(train_with_cli(*argv), train_with_cli(*argv, "out=uninterrupted"))


def test_loading_a_run_imports_only_its_model():
    run_directory = train_with_cli(*ARGUMENTS, *EXAMPLE_OVERRIDES, "model=resnet32", "trainer.epochs=1")
    shutil.rmtree("components")
    assert f"{read_result(run_directory)['test']['macro']:.2f}" in run_cli("evaluate", run_directory).stdout


def test_load_run_names_trust_argument():
    with pytest.raises(UserError, match="trust=True"):
        load_run(train_with_cli(*ARGUMENTS))


@pytest.mark.parametrize(
    ("dataset", "options"), [("gratings", ()), ("digitslt", ("--config-dir", "own_loss", "loss=poly"))]
)
def test_source_run_falls_back_to_its_stored_code(dataset, options):
    shutil.copytree(PROJECT_DIRECTORY / "examples/own_loss", "own_loss")
    common_overrides = ("trainer.epochs=1", "trainer.device=cpu")
    source_run = train_with_cli(*COMPONENTS, f"dataset={dataset}", "model=small", *common_overrides)
    argv = ("experiment=crt", f"source={source_run}", *common_overrides, *options)
    expected_run = train_with_cli(*argv, *COMPONENTS, "--trust", "out=expected")
    shutil.rmtree("components")
    assert "--trust" in get_error_message(*argv)
    import_paths = list(sys.path)
    run_cli("-m", *argv, "--trust", "seed=0,1", "--jobs", "2", "out=sweep")  # in worker processes
    actual_run = train_with_cli(*argv, "--trust")
    assert (sys.path, "small_net" in sys.modules) == (import_paths, False)
    assert actual_run.parent.name == expected_run.parent.name
    assert_same_weights(actual_run, expected_run)
    assert "small_net.py" in list_stored_files(actual_run)


def test_report_names_each_component_once():
    train_with_cli(*ARGUMENTS, "optimizer.parameter_groups=[{pattern:model.head.*,lr_scale:2}]")
    train_with_cli(*ARGUMENTS, "method=consistency", "optimizer=signum")
    expected_keys = {"method", "optimizer", "optimizer.parameter_groups"}
    assert set(read_report_settings()[0]) == expected_keys
    assert "[{pattern:model.head.*,lr_scale:2.0}]" in run_cli("report", "runs").stdout


def test_report_distinguishes_versions_of_a_component():
    for comment in ("first", "second"):
        train_with_cli(*ARGUMENTS, write_component("loss", f"class Custom(CrossEntropy): pass  # {comment}"))
    assert [list(settings) for settings in read_report_settings()] == [["loss.code"]] * 2


def test_optimizer_yaml_without_target_extends_builtin_option():
    Path("components/optimizer/derived.yaml").write_text("defaults: [adamw]\nlr: 0.003\n")
    expected_run = train_with_cli(*ARGUMENTS, "optimizer=adamw", "optimizer.lr=0.003")
    assert train_with_cli(*ARGUMENTS, "optimizer=derived") == expected_run
    Path("components/optimizer/derived.yaml").write_text("lr: 0.003\n")
    assert "needs a _target_" in get_error_message(*ARGUMENTS, "optimizer=derived")


def test_torch_optimizer_is_not_stored_as_custom_code():
    Path("components/optimizer/library.yaml").write_text("defaults: [adamw]\n_target_: torch.optim.AdamW\n")
    run_directory = train_with_cli(*ARGUMENTS, "optimizer=library")
    assert list_stored_files(run_directory) == {"model/tiny.yaml", "optimizer/library.yaml", "tiny_net.py"}
    assert "optimizer.code" not in json.loads((run_directory / "run.json").read_text())["recipe"]
    assert_same_weights(run_directory, train_with_cli(*ARGUMENTS, "optimizer=adamw"), tolerance=1e-5)
    assert train_with_cli("repeat", run_directory, "--trust").name == "seed1"


def test_reexported_class_is_stored_and_its_edit_is_detected():
    package = Path("components/loss_package")
    package.mkdir()
    (package / "__init__.py").write_text("from .poly_loss import PolyLoss\n")
    defining_file = Path("components/poly_loss.py").rename(package / "poly_loss.py")
    Path("components/loss/poly.yaml").write_text("_target_: loss_package.PolyLoss\nepsilon: 1\n")
    assert "loss_package/poly_loss.py" in list_stored_files(train_with_cli(*ARGUMENTS, "loss=poly"))
    defining_file.write_text(defining_file.read_text().replace("self.epsilon *", "2 * self.epsilon *"))
    assert "other source code" in get_error_message(*ARGUMENTS, "loss=poly")


def test_finish_step_override_does_not_disable_loss_state():
    method = write_component(
        "method",
        """
        class Custom(Supervised):
            def __init__(self, context):
                super().__init__(context)
                self.register_buffer("image_count", torch.zeros(()))

            def finish_step(self, batch):
                self.image_count += batch.size
        """,
    )
    run_directory = train_with_cli(*ARGUMENTS, method, "loss=seen_prior")
    assert torch.load(run_directory / "checkpoint.pt")["method"]["image_count"] == 2 * 405
    assert_same_weights(run_directory, train_with_cli(*ARGUMENTS, "loss=seen_prior"))


def test_teacher_stays_in_evaluation_mode():
    method = write_component(
        "method",
        """
        class Custom(Supervised):
            def __init__(self, context):
                super().__init__(context)
                self.teacher = torch.nn.BatchNorm2d(3, affine=False).eval()
                self.student = torch.nn.BatchNorm2d(3, affine=False)

            def forward(self, batch):
                images, _ = self.mix_view(batch)
                self.teacher(images), self.student(images)
                return super().forward(batch)
        """,
    )
    state = torch.load(train_with_cli(*ARGUMENTS, method, "trainer.eval_every=1") / "checkpoint.pt")["method"]
    assert (state["teacher.num_batches_tracked"], state["student.num_batches_tracked"]) == (0, 2 * 13)


def test_method_logs_terms_and_saves_its_auxiliary_head():
    run_directory = train_with_cli(*ARGUMENTS, "method=consistency", "method.weight=2")
    classification, consistency = (read_metrics(run_directory, name) for name in ("classification_loss", "consistency"))
    assert read_metrics(run_directory, "loss") == pytest.approx(np.add(classification, 2 * np.array(consistency)))
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/consistency")] == pytest.approx(consistency)
    checkpoint = torch.load(run_directory / "checkpoint.pt")
    assert set(checkpoint["method"]) == {"predictor.weight", "predictor.bias"}


def test_second_view_does_not_change_the_first():
    expected_run = train_with_cli(*ARGUMENTS)
    assert_same_weights(train_with_cli(*ARGUMENTS, "method=consistency", "method.weight=0"), expected_run)


def test_two_ranks_match_one_with_gathered_features_and_pixel_fractions():
    method = write_component(
        "method",
        """
        class Custom(Method):
            def forward(self, batch):
                images, target = self.mix_view(batch)
                features = self.extract_features(images)
                all_features = batch.gather_rows(features[0])
                similarity = (all_features @ all_features.T).logsumexp(1).mean()
                return self.compute_classification_loss(features, target) + similarity
        """,
    )
    # 405 images leave a last batch of one.
    argv = (*ARGUMENTS, method, "augmentation=saliency", "reweight=cb", "trainer.batch_size=101", "optimizer.lr=0.01")
    assert_same_weights(run_with_torchrun(2, *argv), train_with_cli(*argv), tolerance=1e-5)


def test_two_view_method_compiles_as_one_graph(monkeypatch):
    argv = (*ARGUMENTS, "method=consistency", "augmentation=saliency", "trainer.batch_size=81")
    expected_run = train_with_cli(*argv)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    actual_run = train_with_cli(*argv, "trainer.compile=true", "out=compiled")
    assert read_metrics(actual_run, "consistency") == pytest.approx(read_metrics(expected_run, "consistency"), rel=1e-4)


def test_loss_receives_model_and_feature_count_and_logs_terms():
    loss = write_component(
        "loss",
        """
        class Custom(CrossEntropy):
            def __init__(self, class_counts, feature_count, model):
                super().__init__(class_counts)
                self.feature_count, self.model = feature_count, model

            def total(self, logits, target, features):
                self.log_term("feature_count", torch.tensor(self.feature_count))
                self.log_term("head_size", torch.tensor(self.model.head.weight.numel()))
                return super().total(logits, target, features)
        """,
    )
    run_directory = train_with_cli(*ARGUMENTS, loss)
    assert (read_metrics(run_directory, "feature_count"), read_metrics(run_directory, "head_size")) == (
        [16] * 2,
        [160] * 2,
    )
    assert_same_weights(run_directory, train_with_cli(*ARGUMENTS))


def test_pixel_fractions_reach_the_loss():
    mixer = write_component(
        "augmentation",
        """
        class Custom(Mixer):
            def forward(self, images, params):
                return images[0], torch.stack([torch.ones_like(params), torch.zeros_like(params)])
        """,
    )
    actual_run, expected_run = train_with_cli(*ARGUMENTS, mixer), train_with_cli(*ARGUMENTS, "augmentation=none")
    assert_same_weights(actual_run, expected_run, tolerance=1e-6)


def test_custom_sampler_chooses_the_foregrounds():
    labels = read_dataset(compose_config("dataset=digitslt").dataset).train.labels
    with add_import_path(Path("components")):
        config = ConfigComposer(Path("components").absolute())({"dataset": "digitslt", "sampler": "tail"})
        plan = build.build_planner(config, labels).plan_epoch(20)
    assert set(plan.views[0].labels[1, plan.is_mixed[np.arange(len(labels)) // 32]]) == {6, 7, 8, 9}


@pytest.mark.parametrize(
    ("group", "source", "message"),
    [
        ("augmentation", "class Custom(Mixer):\n def forward(self, images, params): return images[0]", "sum to 1"),
        (
            "augmentation",
            "class Custom(Mixer):\n def forward(self, images, params): return images",
            "must return images",
        ),
        (
            "sampler",
            "class Custom(Sampler):\n def sample_indices(self, rng, count): return -np.arange(count)",
            "0 to 404",
        ),
        ("transform", "class Custom(Transform):\n def __call__(self, images, rng): return images / 255", "torch.uint8"),
        ("method", "class Custom(Method):\n def forward(self, batch): return torch.ones(2)", "a scalar tensor"),
        ("method", "class Custom(Method):\n def forward(self, batch): self.log_term('lr', batch.progress)", "reserves"),
        ("method", "class Custom(Mixer): pass", "must be a subclass"),
    ],
)
def test_invalid_component_raises_error(group, source, message):
    assert message in get_error_message(*ARGUMENTS, write_component(group, source))
