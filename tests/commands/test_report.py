import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_runs import build_figures, get_report_rows, write_fake_runs
from scipy.stats import ttest_ind
from support import DIGITS_ARGV, PROJECT_DIRECTORY, get_error_message, read_csv, run_cli, train_with_cli

from cmo_bench.reporting.figures import save_figure
from cmo_bench.runs import RunDirectory


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        ("text", "42.11 ± 0.35"),
        ("markdown", "| 42.11 ± 0.35 |"),
        ("latex", r"& 42.11 $\pm$ 0.35 &"),
        ("csv", ",3,42.1"),
    ],
)
def test_report_prints_mean_and_sample_std(output_format, expected):
    write_fake_runs("", 42.21, 41.72, 42.40)
    assert expected in run_cli("report", "runs", "--format", output_format).stdout


def test_report_shows_only_differing_settings():
    write_fake_runs("loss=ce", 40)
    write_fake_runs("loss=ride", 50)
    assert [row["settings"] for row in get_report_rows()] == [
        {"loss": "ce", "reweight": "none"},
        {"loss": "ride", "reweight": "drw"},
    ]


def test_report_separates_runs_by_recipe_and_fingerprint():
    write_fake_runs("", 40)
    write_fake_runs("trainer.epochs=100", 41)
    write_fake_runs("dataset.split_seed=1", 42)
    write_fake_runs("", 43, class_counts=[3] * 100)
    assert [row["n"] for row in get_report_rows()] == [1] * 4
    assert set(get_report_rows()[0]["settings"]) == {"trainer.epochs", "dataset.split_seed", "data"}


def test_gain_uses_baseline_with_matching_settings():
    baseline_accuracies, cmo_accuracies = [38.81, 38.46, 38.22], [42.21, 41.72, 42.40]
    write_fake_runs("augmentation=none", *baseline_accuracies)
    write_fake_runs("", *cmo_accuracies)
    write_fake_runs("loss=ldam augmentation=none", 10)
    write_fake_runs("loss=ldam", 11)
    write_fake_runs("dataset.imbalance_factor=10", 60)
    gains = {row["macro"]["mean"] // 1: row["gain"] for row in get_report_rows("--baseline", "augmentation=none")}
    assert gains[42]["interval"] == pytest.approx(
        list(ttest_ind(cmo_accuracies, baseline_accuracies, equal_var=False).confidence_interval())
    )
    assert (gains[11]["points"], gains[11]["interval"], gains[38], gains[60]) == (1, None, None, None)
    assert "No row matches" in get_error_message("report", "runs", "--baseline", "loss=ib")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("loss=bsce", 46.6),
        ("loss=ldam reweight=drw dataset.imbalance_factor=10 trainer.precision=bfloat16", 58.4),
        ("loss=ride augmentation=none", 48.6),
        ("method=proco dataset.imbalance_factor=50", 57.1),
        ("method=proco augmentation=cmo", None),
        ("method=proco experiment=long transform=autoaugment", None),
        ("method=glmc", None),
        ("method=glmc model.width=64", None),
        ("method=glmc model.width=64 dataset.split_seed=3407 dataset.imbalance_factor=50", 63.78),
        ("experiment=sam", 45.4),
        ("loss=bsce dataset.split_seed=1", None),
        ("loss=bsce experiment=quick", None),
        ("loss=bsce sampler.level=class", None),
        ("loss=bsce model=resnet18", None),
        ("loss=bsce optimizer.muon_lr=0.01", None),
        ("loss=bsce dataset.imbalance_factor=10", None),
    ],
)
def test_published_accuracy_requires_published_recipe(overrides, expected):
    write_fake_runs(overrides, 40)
    assert get_report_rows()[0]["published"] == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("method=proco", []),
        ("method=glmc dataset.imbalance_factor=50", ["dataset.imbalance_factor"]),
        (
            "method=glmc dataset.imbalance_factor=50 method.consistency_weight=4",
            ["dataset.imbalance_factor", "method.consistency_weight"],
        ),
        ("dataset=placeslt method=probe", []),
    ],
)
def test_departures_exclude_values_of_method_recipe(overrides, expected):
    run = write_fake_runs(overrides, None, class_counts=[3] * 100)
    assert sorted(run.read_metadata().departures) == expected


def test_departures_exclude_profile_that_source_run_lacks():
    source_directory = PROJECT_DIRECTORY / "tests" / "stored" / "format1_resnet32"
    run = write_fake_runs(f"experiment=lws source={source_directory}", None, class_counts=[3] * 100)
    assert run.read_metadata().departures == ["source"]


def test_report_lists_missing_failed_and_corrupt_runs():
    write_fake_runs("", 40, None, None).record_failure("out of memory")
    write_fake_runs("loss=ib", 30).result_file.write_text("{")
    command_result = run_cli("report", "runs")
    assert "seed 1 not started; seed 2 failed: out of memory" in command_result.stdout
    assert "ib-cmo" in command_result.stderr


def test_report_deduplicates_runs_and_notes_environments():
    write_fake_runs("", 40)
    write_fake_runs("seed=1", 42, precision="bfloat16", world_size=4)
    shutil.copytree("runs/cifar100lt", "runs/backup")
    (row,) = get_report_rows()
    assert (row["n"], row["notes"]) == (2, ["pools precision bfloat16 and float32", "pools world size 1 and 4"])


def test_report_escapes_special_characters():
    for name in ("=1+1", "a_b & c", "$x$", "a|b"):
        write_fake_runs(f"model=timm model.name='{name}'", 40)
    assert "'=1+1" in [row["model.name"] for row in read_csv(run_cli("report", "runs", "--format", "csv").stdout)]
    latex, markdown = (run_cli("report", "runs", "--format", name).stdout for name in ("latex", "markdown"))
    assert all(text in latex for text in (r"a\_b \& c", r"\$x\$", r"a\textbar{}b"))
    assert all(text in markdown for text in (r"a\|b", r"\$x\$"))
    write_fake_runs(r"model=timm model.name='$\frac$'", 40)  # parsed as mathtext, this would fail to draw
    run_cli("report", "runs", "--plots", "plots")


def test_report_groups_second_stage_seeds():
    for seed in (0, 1):
        train_with_cli(
            "experiment=lws", f"source={train_with_cli(*DIGITS_ARGV, f'seed={seed}')}", "--trust", *DIGITS_ARGV[2:]
        )
    assert [row["seeds"] for row in get_report_rows()] == [[0, 1], [0, 1]]


def test_report_writes_plot_files():
    run_cli("-m", *DIGITS_ARGV, "augmentation=none,cmo", "sampler.r=0.5,2")
    run_cli("report", "runs", "--plots", "plots", "--baseline", "augmentation=none")
    names = {"accuracy_by_class_size", "gain_per_class", "learning_curves", "accuracy_by_sampler_r"}
    assert {path.name: path.read_bytes()[1:4] for path in Path("plots").iterdir()} == {
        f"{name}.{suffix}": suffix.upper().encode() for name in names for suffix in ("png", "pdf")
    }


def test_figures_show_accuracies_gains_and_sweep():
    class_counts = list(range(101, 1, -1))
    write_fake_runs("augmentation=none", 30, class_counts=class_counts)
    write_fake_runs("sampler.r=0.5", 40, 42, class_counts=class_counts)
    write_fake_runs("sampler.r=2", 50, class_counts=class_counts)
    figures = build_figures(baseline="augmentation=none")
    assert list(figures) == ["accuracy_by_class_size", "gain_per_class", "accuracy_by_sampler.r"]

    (accuracy_axes,), (gain_axes,), (sweep_axes,) = (figure.axes for figure in figures.values())
    class_offsets = np.linspace(10, -10, 100)
    for scatter, line, macro in zip(accuracy_axes.collections, accuracy_axes.lines, (30, 41, 50), strict=True):
        np.testing.assert_allclose(scatter.get_offsets(), np.c_[class_counts, macro + class_offsets])
        np.testing.assert_allclose(line.get_ydata(), macro + class_offsets[::-1].reshape(10, 10).mean(1))
    for scatter, gain in zip(gain_axes.collections, (11, 20), strict=True):
        np.testing.assert_allclose(scatter.get_offsets(), np.c_[class_counts, [gain] * 100])
    assert [text.get_text() for text in figures["gain_per_class"].legends[0].texts] == [
        "CE + CMO (r=0.5)",
        "CE + CMO (r=2)",
    ]
    assert figures["gain_per_class"].get_suptitle() == "CIFAR-100-LT, imbalance factor 100\nBaseline: CE"
    assert sweep_axes.lines[0].get_xydata().tolist() == [[0.5, 41], [2, 50]]
    assert sweep_axes.collections[0].get_segments()[0][:, 1] == pytest.approx([41 - 2**0.5, 41 + 2**0.5])


@pytest.mark.parametrize(
    ("group", "default", "option"), [("method", "supervised", "bcl"), ("optimizer", "sgd", "adamw")]
)
def test_group_omitted_from_recipe_has_default_option(group, default, option):
    run = write_fake_runs("", 40)
    copied_run = RunDirectory(shutil.copytree(run.path, Path("runs/copy/seed0")))
    metadata = run.read_metadata()
    copied_run.write_metadata(dataclasses.replace(metadata, hash="0", recipe=metadata.recipe | {group: option}))
    baseline, candidate = get_report_rows("--baseline", f"{group}={default}")
    assert (baseline["settings"], candidate["settings"]) == ({group: default}, {group: option})
    assert (baseline["gain"], candidate["gain"]["over_row"]) == (None, 1)
    assert (baseline["published"], candidate["published"]) == (43.9, None)
    csv_row = read_csv(run_cli("report", "runs", "--format", "csv").stdout)[1]
    assert (csv_row["method"], csv_row["method.kind" if group == "method" else group]) == (metadata.method, option)


def test_report_rejects_path_without_runs():
    assert "is not a directory" in get_error_message("report", "rusn")
    assert "no runs" in get_error_message("report", ".")


def test_learning_curves_draw_every_evaluated_epoch():
    expected = {}
    for seed, interval in enumerate((2, 3)):
        run_directory = train_with_cli(
            *DIGITS_ARGV, "trainer.epochs=6", f"trainer.eval_every={interval}", f"seed={seed}"
        )
        for row in read_csv((run_directory / "metrics.csv").read_text())[interval - 1 :: interval]:
            expected.setdefault(int(row["epoch"]) + 1, []).append(float(row["test_macro"]))
    (line,) = build_figures()["learning_curves"].axes[1].lines
    assert line.get_xydata().tolist() == [[epoch, np.mean(expected[epoch])] for epoch in (2, 3, 4, 6)]


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex", "csv", "json"])
def test_report_notes_diverged_seed_and_excludes_it_from_mean(output_format):
    diverged_run = write_fake_runs("", 40.25, 42.25, 1.0)
    diverged_run.write_result(diverged_run.read_result() | {"diverged": True})
    table = run_cli("report", "runs", "--format", output_format).stdout
    assert "41.25" in table
    assert "seed 2 diverged" in table


def test_caveats_appear_in_summary_and_report_notes():
    run = RunDirectory(train_with_cli(*DIGITS_ARGV))
    run.write_result(run.read_result() | {"caveats": ["The score of class 9 is optimistic."]})
    assert run_cli(*DIGITS_ARGV).stdout.splitlines()[-2] == "The score of class 9 is optimistic."
    assert get_report_rows()[0]["notes"] == ["The score of class 9 is optimistic"]


@pytest.mark.parametrize("method_count", [2, 12])
def test_figures_fit_one_column(method_count):
    run = write_fake_runs("loss=bsce", 40)
    metadata, result = run.read_metadata(), run.read_result()
    for index in range(1, method_count):
        recipe = metadata.recipe | {"loss": f"a_custom_loss_with_a_name_that_needs_a_second_line_{index}"}
        run_copy = RunDirectory(Path(f"runs/{index}/seed0"))
        run_copy.write_metadata(dataclasses.replace(metadata, recipe=recipe, hash=str(index)))
        run_copy.write_result(result)
    figure = build_figures()["accuracy_by_class_size"]
    save_figure(figure, Path("figure.pdf"), crop=False)
    content = Path("figure.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in content  # 3.25 inches
    assert (b"/FontFile2" in content, b"/Type3" in content) == (True, False)
    figure.draw_without_rendering()
    legend_box, axes_box = figure.legends[0].get_window_extent(), figure.axes[0].get_window_extent()
    assert len(figure.legends[0].texts) == method_count
    assert legend_box.height < axes_box.height
    assert 0 <= legend_box.x0 < legend_box.x1 <= figure.bbox.width


def test_imbalance_profiles_have_distinct_cells_and_titles():
    write_fake_runs("", 40)
    write_fake_runs("dataset.imbalance_profile=step", 41)
    assert [row["settings"]["dataset.imbalance_profile"] for row in get_report_rows()] == ["exponential", "step"]
    assert [figure.get_suptitle() for figure in build_figures().values()] == [
        "CIFAR-100-LT, imbalance factor 100",
        "CIFAR-100-LT, step imbalance, factor 100",
    ]
