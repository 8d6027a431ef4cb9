import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DIGITS_ARGV, PROJECT_DIRECTORY, compose_config, get_error_message, run_cli, train_with_cli

from cmo_bench.config.groups import GROUPS, list_group_options
from cmo_bench.config.identity import build_recipe, compute_run_hash

INVALID_OVERRIDES = [
    ("sampler.rr=1", "Did you mean sampler.r?"),
    ("+sampler.rr=1", "Did you mean sampler.r?"),
    ("loss=focal ++loss.gama=1", "Did you mean loss.gamma?"),
    ("epochs=3", "Did you mean trainer.epochs?"),
    ("loss=bsc", "Did you mean bsce?"),
    ("los=ce", "Did you mean loss?"),
    ("trainer.epochs=many", "trainer.epochs must be a whole number"),
    ("trainer.epochs=0", "trainer.epochs must be at least 1"),
    ("trainer.precision=bf16", "Did you mean bfloat16?"),
    ("optimizer.lr=nan", "optimizer.lr must be a finite number"),
    ("augmentation.prob=50", "augmentation.prob must be a fraction"),
    ("augmentation.start=0.9 augmentation.stop=0.1", "must be below augmentation.stop"),
    ("schedule.milestones=[160,180]", "schedule.milestones must be a fraction"),
    ("loss=focal loss.gamma=-1", "loss.gamma must be at least 0"),
    ("loss=focal loss.gamma=two", "loss.gamma must be a finite number"),
    ("loss=ldam model.head=linear", "needs model.head=cosine"),
    ("loss=ride model.experts=1", "at least two experts"),
    ("loss=ride model=timm", "no expert form"),
    ("model=timm model.name=resnet18.a1_in1", "Did you mean resnet18.a1_in1k?"),
    ("dataset.imbalance_factor=0.01", "Did you mean 100?"),
    (
        "dataset=cifar100lt dataset.imbalance_factor=1000",
        "leaves 10 of 100 classes empty. The largest factor that works is 500",
    ),
    ("dataset=folder", "dataset.root needs a value"),
    ("experiment=crt", "Add source=RUN"),
    ("experiment=crt source=nowhere", "nowhere is not a run"),
    ("optimizer=adamw optimizer.betas=[0.9]", "optimizer.betas needs two values"),
    ("loss=ldam loss.scale=0", "loss.scale must be above 0"),
    ("seed=0,1", "Train with -m"),
    ("loss=ib loss.start=100", "loss.start must be a fraction"),
    ("trainer.workers=atuo", "It can also be auto"),
    ("seed", "Write key=value"),
    ("sampler.r=null", "sampler.r needs a value"),
    ("trainer.device=gpu", "auto, cpu, cuda, cuda:N or mps"),
    ("--jobs 2", "Add -m"),
    ("-m seed=range(0,100000000)", "the limit is 10,000"),
    ("-m seed=shuffle(range(0,1000000000))", "the limit is 10,000"),
    ("-m optimizer.lr=sort(range(0.1,1,1e-12))", "the limit is 10,000"),
    ("-m seed=range(0,5,0)", "Cannot read the value"),
    ("seed=" + "[" * 30 + "]" * 30, "limit of 20 levels"),
    (f"trainer.batch_size={10**20}", "limit of a 64-bit integer"),
    ("trainer.batch_size=1000000000", "at most 65,536"),
    ("trainer.epochs=1000000000", "at most 100,000"),
    ("trainer.workers=100000", "at most 256"),
    ("model.experts=100000", "at most 32"),
    ("model=resnet50 model.weights=V2", "must be IMAGENET1K_V1"),
]


@pytest.mark.parametrize(("overrides", "message"), INVALID_OVERRIDES)
def test_invalid_override_raises_before_writing(overrides, message):
    assert message in get_error_message("dataset=digitslt", *overrides.split())
    assert not list(Path().iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_only_auto_device_falls_back_to_cpu():
    assert "torch sees 0 GPUs" in get_error_message(*DIGITS_ARGV, "trainer.device=cuda")
    assert "on cpu" in run_cli(*DIGITS_ARGV, "trainer.device=auto").stderr


def test_unknown_command_suggests_closest_match():
    assert "Did you mean report?" in get_error_message("reprot", "runs")


def test_overrides_take_precedence_over_defaults():
    config = compose_config(
        "optimizer.weight_decay=0.1", "reweight=none", "loss=ride", "experiment=quick", "trainer.epochs=3"
    )
    assert (config.optimizer.weight_decay, config.reweight.start, config.trainer.epochs) == (0.1, None, 3)
    assert compose_config("dataset=imagenetlt", "experiment=long").schedule.kind == "cosine"
    assert compose_config("dataset=imagenetlt", "experiment=long", "schedule=step").schedule.kind == "step"


def test_mixup_window_is_independent_of_experiment():
    augmentation = compose_config("augmentation=mixup", "experiment=quick").augmentation
    assert (augmentation.prob, augmentation.start, augmentation.stop) == (1, 0, 1)


def test_equivalent_configs_share_run_directory():
    run_directory = train_with_cli(*DIGITS_ARGV)
    equivalent_overrides = (
        "sampler.r=1",
        "sampler.r=1.0",
        "trainer.eval_every=1",
        "trainer.compile=false",
        "schedule.late_start=0.5",
    )
    assert {train_with_cli(*DIGITS_ARGV, override) for override in equivalent_overrides} == {run_directory}
    assert train_with_cli(*DIGITS_ARGV, "seed=1") == run_directory.with_name("seed1")
    distinct_overrides = ("sampler.r=2", "trainer.precision=float32", "dataset.split_seed=1", "sampler.level=class")
    assert (
        len({run_directory.parent, *(train_with_cli(*DIGITS_ARGV, override).parent for override in distinct_overrides)})
        == 5
    )


def test_hash_matches_released_value():
    recipe = build_recipe(compose_config("loss=bsce", "trainer.precision=bfloat16"))
    assert compute_run_hash(recipe, "6efc27448f6e63f1", None) == "b8dac382a6"


def test_unused_override_warns_and_deduplicates_jobs():
    command_result = run_cli(*DIGITS_ARGV, "-m", "augmentation=none", "sampler.r=0.5,1,2")
    assert command_result.stderr.count("sampler.r has no effect with augmentation=none") == 1
    assert len(list(Path().rglob("result.json"))) == 1


@pytest.mark.parametrize("output_directory", ["my runs", "a=b", "x,y", "résultats (1)", "it's"])
def test_path_overrides_are_parsed_literally(output_directory):
    run_cli("seed=0", "-m", *DIGITS_ARGV, f"out={output_directory}")
    assert len(list(Path(output_directory).rglob("result.json"))) == 1


def test_csv_columns_stay_strings_and_image_directory_is_absolute():
    overrides = ("dataset=csv", "dataset.root=a.csv", "model=tiny")
    assert compose_config(*overrides).dataset.image_directory == "auto"
    columns = ("dataset.label_column=2019", "dataset.path_column=file name (é)")
    dataset = compose_config(*overrides, *columns, "dataset.image_directory=my images").dataset
    assert (dataset.label_column, dataset.path_column) == ("2019", "file name (é)")
    assert dataset.image_directory == str(Path.cwd() / "my images")


def test_resize_mode_override_applies_to_legacy_sources_and_file_benchmarks():
    source = f"source={PROJECT_DIRECTORY / 'tests/stored/format1_image_directory'}"
    for override in (source, "dataset=imagenetlt", "dataset=inat2018"):
        assert "transform.resize_mode" not in build_recipe(compose_config(override))
        assert build_recipe(compose_config(override, "transform.resize_mode=pad"))["transform.resize_mode"] == "pad"
    assert compose_config(source, "transform.max_value=1023").transform.max_value == 1023


def test_help_lists_commands_groups_and_examples():
    text = run_cli("--help").stdout
    assert all(option in text for group in GROUPS for option in list_group_options(group))
    assert "evaluate" in text
    assert "cmo-bench dataset=cifar100lt loss=bsce" in text


@pytest.mark.parametrize("argv", [["--help"], ["sampler.rr=1"], ["report", "."]])
def test_quick_commands_do_not_import_torch(argv, digits_run):
    script = f"import sys; from cmo_bench.cli import main; main({argv}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=digits_run, capture_output=True)


def test_plan_prints_timeline_without_dataset():
    lines = [line.split(maxsplit=2) for line in run_cli("plan", "loss=ldam", "reweight=drw").stdout.splitlines()]
    assert ["4", "0.1", "mixing on, with probability 0.5"] in lines
    assert ["160", "0.001", "lr × 0.01; re-weighting on"] in lines
    assert ["197", "1e-05", "mixing off"] in lines
    assert not list(Path().iterdir())


def test_plan_prints_foreground_fraction_per_group():
    lines = [line.split() for line in run_cli("plan", "dataset=digitslt").stdout.splitlines()]
    assert ["few", "4", "41", "10.1%", "40.0%"] in lines


def test_plan_validates_loss_arguments():
    assert "loss.gamma" in get_error_message("plan", "loss=focal", "loss.gamma=-1")
