"""The paper layout of `report`, and the options that select, pool and name its rows."""

import dataclasses
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_runs import get_report_rows, write_fake_runs
from scipy.stats import ttest_ind, ttest_rel
from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    create_image_directory,
    get_error_message,
    read_csv,
    run_cli,
    train_with_cli,
)

from cmo_bench.runs import RunDirectory

BY_FACTOR = ("--columns", "dataset.imbalance_factor")


def get_tables(*options):
    """Return each Markdown table of the report as a dict of row label to cells. The header comes first."""
    paragraphs = run_cli("report", "runs", "--layout", "paper", "--format", "markdown", *options).stdout.split("\n\n")
    tables = []
    for paragraph in (paragraph for paragraph in paragraphs if paragraph.startswith("|")):
        header, _, *rows = [re.split(r" +\| ", line.strip("| ")) for line in paragraph.splitlines()]
        tables.append({label: cells for label, *cells in (header, *rows)})
        assert len(tables[-1]) == len(rows) + 1  # the labels are distinct
    return tables


def get_labels(*options):
    return [label for label in list(get_tables(*options)[0])[1:] if not label.endswith("†")]


def test_each_timm_network_has_its_own_column():
    write_fake_runs("", 40)
    write_fake_runs("model=timm model.name=test_convnext", 41)
    write_fake_runs("model=timm model.name=test_vit", 42)
    header, *rows = get_tables("--columns", "model")[0].items()
    assert rows[0][0] == "CE + CMO"
    assert [label for label, _ in rows[1:]] == ["CE + CMO†"]
    scores = {heading.removeprefix("Model "): cell for heading, cell in zip(header[1], rows[0][1], strict=True)}
    assert scores == {"ResNet-32": "40.0", "test_convnext": "41.0", "test_vit": "42.0"}


def test_four_methods_at_three_factors_give_four_rows():
    accuracies = {
        "augmentation=none": (38, 44, 56),
        "method=glmc": (50, 55.04, 60),  # its recipe depends on the factor
        "loss=ldam reweight=drw": (46, 54.96, 58),
        "method=proco": (52, 54.94, 64),
    }
    for overrides, values in accuracies.items():
        for factor, accuracy in zip((100, 50, 10), values, strict=True):
            write_fake_runs(f"{overrides} dataset.imbalance_factor={factor}", accuracy)
    latex = run_cli("report", "runs", *BY_FACTOR, "--format", "latex").stdout
    header, rows, published_rows = latex.partition("\\bottomrule")[0].split("\\midrule\n")
    assert header.endswith("Method & 100 & 50 & 10 \\\\\n")
    assert rows.splitlines() == [
        r"CE & 38.0 & 44.0 & 56.0 \\",
        r"LDAM-DRW + CMO & 46.0 & \textbf{55.0} & 58.0 \\",
        r"GLMC & 50.0 & \textbf{55.0} & 60.0 \\",
        r"ProCo & \textbf{52.0} & 54.9 & \textbf{64.0} \\",
    ]
    assert published_rows.splitlines() == [
        r"CE$^\dagger$ & 38.6 & -- & -- \\",
        r"LDAM-DRW + CMO$^\dagger$ & 47.2 & 51.7 & 58.4 \\",
        r"ProCo$^\dagger$ & 52.8 & 57.1 & 65.5 \\",
    ]
    assert "†" not in run_cli("report", "runs", *BY_FACTOR, "--split", "validation").stdout


def test_rows_that_differ_in_another_setting_get_distinct_names():
    for overrides in ("", "sampler.r=2", "loss=bsce experiment=long", "loss=ride optimizer=adamw", "loss=ib seed=1"):
        write_fake_runs(overrides, 40)
    write_fake_runs("dataset.imbalance_factor=10 sampler.r=2", 40)
    run = write_fake_runs("loss=ib", 40)  # as if a default had changed between two releases
    metadata = run.read_metadata()
    run.write_metadata(dataclasses.replace(metadata, hash="0", recipe=metadata.recipe | {"optimizer.momentum": 0.5}))
    assert set(get_labels(*BY_FACTOR)) == {
        "CE + CMO (r=1)",
        "CE + CMO (r=2)",
        "Balanced Softmax + CMO (long recipe)",
        "RIDE + CMO (AdamW)",
        "IB + CMO (momentum=0.5)",
        "IB + CMO (momentum=0.9)",
    }
    assert get_tables(*BY_FACTOR)[0]["CE + CMO (r=1)"] == ["**40.0**", "–"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("transform=strong transform.size=16", "strong transform, size=16"),
        ("optimizer=adamw optimizer.lr=0.1", "AdamW, lr=0.1"),  # the default of SGD, but not of AdamW
    ],
)
def test_override_within_selected_option_is_named(overrides, expected):
    write_fake_runs(overrides, 40)
    assert f"ResNet-32, {expected}." in run_cli("report", "runs", "--layout", "paper").stdout
    write_fake_runs("loss=ib", 40)
    assert set(get_labels(*BY_FACTOR)) == {f"CE + CMO ({expected})", "IB + CMO"}


def test_rows_on_other_data_are_named_and_not_ranked_together():
    write_fake_runs("augmentation=none", 40, class_counts=[3] * 100)
    write_fake_runs("", 50, class_counts=[4] * 100)
    _, *rows = get_tables("--metrics", "overall")[0].items()
    assert [(re.sub("=[0-9a-f]{6}", "", label), cells) for label, cells in rows] == [
        ("CE (data)", ["40.0"]),
        ("CE + CMO (data)", ["50.0"]),
    ]


def test_separate_rankings_are_noted_and_published_rows_omit_our_data_and_precision():
    class_counts = write_fake_runs("trainer.precision=bfloat16", 42).read_result()["class_counts"]
    write_fake_runs("loss=bsce", 46)
    note = "Rows on different data are ranked separately."
    assert note not in run_cli("report", "runs", "--layout", "paper").stdout
    write_fake_runs("", 41, class_counts=class_counts[::-1])
    assert note in run_cli("report", "runs", "--layout", "paper", "--format", "latex").stdout
    assert {label for label in get_tables()[0] if "†" in label} == {"CE + CMO†", "Balanced Softmax + CMO†"}
    write_fake_runs("dataset.imbalance_factor=50", 47)
    assert get_tables(*BY_FACTOR)[0]["CE + CMO†"] == ["43.9", "48.3"]


@pytest.mark.parametrize(
    ("key", "overrides", "expected"),
    [
        ("method", "method=glmc", "GLMC + cRT"),
        ("augmentation", "augmentation=cmo", "CE + CMO + cRT"),
        ("trainer.epochs", "trainer.epochs=5", "CE + CMO + cRT (stage 1: 5 epochs)"),
    ],
)
def test_second_stage_names_the_source_setting_that_its_column_does_not_show(key, overrides, expected):
    write_fake_runs(f"experiment=crt source={write_fake_runs(overrides, 30)}", 35)
    assert expected in get_labels("--columns", key)


def test_second_stage_follows_its_source():
    write_fake_runs(f"experiment=mislas source={write_fake_runs('experiment=mislas_stage1', 30)}", 35)
    assert get_labels() == ["MiSLAS stage 1", "MiSLAS"]


def test_method_columns_do_not_repeat_the_heading():
    write_fake_runs("method=glmc", 30)
    write_fake_runs("method=proco", 35)
    assert get_tables("--columns", "method")[0]["Recipe / Method"] == ["GLMC", "ProCo"]


def test_note_gives_epoch_counts_that_recipes_imply():
    write_fake_runs("", 42)
    write_fake_runs("loss=ldam trainer.epochs=5", 20)  # its label has the count
    assert "Epochs" not in run_cli("report", "runs", "--layout", "paper").stdout
    write_fake_runs("experiment=fast", 46)
    note = "200 for CE + CMO; 40 for Balanced Softmax + CMO (fast recipe)."
    assert f"Epochs: {note}" in run_cli("report", "runs", "--layout", "paper").stdout
    write_fake_runs("dataset.imbalance_factor=50", 47)
    assert f"Epochs at 100: {note}" in run_cli("report", "runs", *BY_FACTOR).stdout


def test_caption_names_the_split_before_the_first_score():
    write_fake_runs("", 40)
    caption = run_cli("report", "runs", "--metrics", "time,overall,ece").stdout
    assert caption.startswith("Training time (min), test macro accuracy (%) and expected calibration error")


def test_second_stage_is_named_and_published_by_its_source():
    for overrides in ("dataset.imbalance_factor=100", "dataset.imbalance_factor=50", "trainer.epochs=5"):
        source = write_fake_runs(f"experiment=mislas_stage1 {overrides}", 40)
        write_fake_runs(f"experiment=mislas source={source}", 45)
    write_fake_runs(f"experiment=crt source={write_fake_runs('loss=ldam', 30)}", 35)
    (table,) = get_tables(*BY_FACTOR)
    assert table["MiSLAS"] == ["**45.0**", "**45.0**"]
    assert table["MiSLAS (stage 1: 5 epochs)"] == ["**45.0**", "–"]
    assert table["LDAM + CMO + cRT"] == ["35.0", "–"]
    assert {label: cells for label, cells in table.items() if "†" in label} == {"MiSLAS†": ["47.0", "52.3"]}


def test_metrics_have_units_directions_and_gain_intervals():
    baseline_accuracies, accuracies = np.array([38.0, 39, 43]), np.array([44.0, 48, 52])
    write_fake_runs("augmentation=none trainer.epochs=5", *baseline_accuracies.tolist())
    write_fake_runs("trainer.epochs=5", *accuracies.tolist())
    options = ("--metrics", "overall,ece,parameters,time", "--baseline", "augmentation=none")
    scores, gains = get_tables(*options)
    assert scores == {
        "Method": ["Overall", "ECE ↓", "Params (M) ↓", "Time (min) ↓"],
        "CE": ["40.0 ± 2.6", "**10.0** ± 0.7", "**0.47**", "**40.0** ± 2.6"],
        "CE + CMO": ["**48.0** ± 4.0", "12.0 ± 1.0", "**0.47**", "48.0 ± 4.0"],
    }
    low, high = ttest_ind(accuracies / 4, baseline_accuracies / 4, equal_var=False).confidence_interval()
    assert gains["CE + CMO vs. CE"][1] == f"+2.0 [{low:+.1f}, {high:+.1f}]"
    row = read_csv(run_cli("report", "runs", *options, "--format", "csv").stdout)[1]
    assert (float(row["ece_gain_low"]), float(row["seconds_mean"])) == pytest.approx((low, 2880))


def test_pool_treats_each_split_seed_as_one_paired_sample():
    baseline_accuracies, accuracies = np.array([[30, 32], [40, 41], [50, 53]]), np.array([[33, 34], [44, 44], [53, 57]])
    for split_seed in range(3):
        write_fake_runs(f"augmentation=none dataset.split_seed={split_seed}", *baseline_accuracies[split_seed].tolist())
        write_fake_runs(f"dataset.split_seed={split_seed}", *accuracies[split_seed].tolist())
    options = ("--pool", "dataset.split_seed", "--baseline", "augmentation=none")
    _, row = get_report_rows(*options)
    expected_interval = list(ttest_rel(accuracies.mean(1), baseline_accuracies.mean(1)).confidence_interval())
    assert row["macro"] == pytest.approx({"mean": accuracies.mean(), "sd": accuracies.mean(1).std(ddof=1)})
    assert (row["gain"]["interval"], row["n"], row["published"]) == (pytest.approx(expected_interval), 6, None)

    write_fake_runs("dataset.split_seed=3", 90)  # the baseline lacks this split
    _, row = get_report_rows(*options)
    assert row["gain"]["interval"] == pytest.approx(expected_interval)
    assert row["notes"] == ["the gain is at dataset.split_seed=0,1,2 only"]
    write_fake_runs("", 10, class_counts=[3] * 100)
    assert "ambiguous" in get_error_message("report", "runs", *options)


def test_where_selects_settings_and_seeds():
    for overrides in ("", "loss=bsce", "loss=ib", "loss=bsce dataset.imbalance_factor=10"):
        write_fake_runs(overrides, 40, 44)
    rows = get_report_rows("--where", "loss=bsce,ib", "--where", "dataset.imbalance_factor=100.0", "--where", "seed=1")
    assert [(row["settings"], row["macro"]["mean"]) for row in rows] == [({"loss": "bsce"}, 44), ({"loss": "ib"}, 44)]
    assert len(get_report_rows("--where", "optimizer.sam_radius=0")) == 4  # a default that recipes omit


def test_invalid_options_name_cause():
    write_fake_runs("", 40)
    for options, expected in {
        "--columns imbalance_factor": "Did you mean dataset.imbalance_factor?",
        "--where loss=ldam": "The runs have ce.",
        "--where loss=ce,bcse": "No run matches --where loss=bcse.",
        "--where loss=ce,augmentation=none": "repeat --where",
        "--pool loss --pool model": "only once",
        "--where loss": "KEY=VALUE",
        "--pool seed": "averages over its seeds",
        "--pool loss --columns loss": "both name loss",
        "--metrics overall,fwe": "'fwe' is not one of overall",
        "--labels missing.yaml": "missing.yaml",
    }.items():
        assert expected in get_error_message("report", "runs", *options.split())


def test_labels_replace_names_and_stay_text():
    write_fake_runs("", 40)
    write_fake_runs("loss=bsce", 41)
    label = r"[a]* <b>x</b> & 5% $c_d$ | \e τ"
    content = f"CE+CMO: '{label}'\r\nloss=bsce: No\r\ndataset.imbalance_factor=100: 1.10\r\nProKo: x\r\n"
    Path("labels.yaml").write_text(content, encoding="utf-8-sig")
    latex, markdown, page = (
        run_cli("report", "runs", *BY_FACTOR, "--labels", "labels.yaml", "--format", output_format)
        for output_format in ("latex", "markdown", "html")
    )
    expected = r"{[}a{]}{*} \textless{}b\textgreater{}x\textless{}/b\textgreater{} \& 5\% $\$$c\_d$\$$ \textbar{} "
    assert f"\n{expected}" + r"\textbackslash{}e $\tau$ & 40.0" in latex.stdout
    assert all(text in latex.stdout for text in ("\nNo + CMO &", "Method & 1.10 "))
    assert latex.stderr.strip().endswith("match nothing in the report: ProKo")
    assert r"| [a]\* \<b\>x\</b\> \& 5% \$c_d\$ \| \\e τ " in markdown.stdout
    assert f'<th scope="row">{html.escape(label)}</th>' in page.stdout
    assert "<b>x" not in page.stdout


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("CE: a: b", "line 1"),
        ("CE,Ours", "not a YAML mapping"),
        ("CE: a\nCE + CMO:", "line 2: the label is empty"),
        ("CE: a\nCE: b", "already has the label a"),
        ("CE: Ours\nCE + CMO: Ours", "names both CE and CE + CMO"),
    ],
)
def test_invalid_labels_file_raises_error(content, expected):
    write_fake_runs("", 40)
    write_fake_runs("augmentation=none", 40)
    Path("labels.yaml").write_text(content)
    assert expected in get_error_message("report", "runs", "--labels", "labels.yaml")


def test_saved_corrections_become_rows():
    run = RunDirectory(train_with_cli(*DIGITS_ARGV, "augmentation=none"))
    assert "--logit-adjust" in get_error_message("evaluate", run, "--trust", "--save")
    expected = [run.read_result()["test"]["macro"]]
    for options in (("--logit-adjust", "auto"), ("--tau-norm", "1")):
        output = run_cli("evaluate", run, "--trust", "--json", "--save", *options).stdout
        expected.append(json.loads(output)["test"]["macro"])
    assert get_labels() == ["CE", "CE + LA", "CE + τ-norm (τ=1)"]
    rows = get_report_rows("--baseline", "augmentation=none", "--metrics", "overall,time")
    assert [row["macro"]["mean"] for row in rows] == expected
    assert [row["gain"]["points"] for row in rows[1:]] == [accuracy - expected[0] for accuracy in expected[1:]]
    assert {row["seconds"]["mean"] for row in rows} == {run.read_result()["seconds"]}
    assert rows[1]["notes"] == [
        "τ was selected on the validation set",
        "the gain is paired, over 1 of the baseline's 1 runs",
    ]
    assert run_cli("report", "runs", "--format", "latex").stdout.isascii()  # pdflatex has no Greek letters

    other_seed_run = train_with_cli(*DIGITS_ARGV, "augmentation=none", "seed=1")
    paired_rows = get_report_rows("--baseline", "augmentation=none")
    assert paired_rows[0]["macro"]["mean"] != expected[0]
    assert [row["gain"] for row in paired_rows] == [row["gain"] for row in rows]
    shutil.rmtree(other_seed_run)

    shutil.copy(train_with_cli(*DIGITS_ARGV, "out=other") / "result.json", run.result_file)
    assert get_labels() == ["CE"]
    assert "saved for another result.json" in run_cli("report", "runs").stderr


def test_save_rejects_scores_on_other_images():
    create_image_directory("photos", {"a": 12, "b": 8})
    create_image_directory("new", {"a": 2, "b": 1}, first_seed=40)
    run_directory = train_with_cli("dataset=folder", "dataset.root=photos", *FILES_ARGV)
    argv = ("evaluate", run_directory, "--trust", "--logit-adjust", "1", "--save", "--root")
    assert "holds other images" in get_error_message(*argv, "new")
    assert get_labels() == ["CE + CMO"]
    run_cli(*argv, Path("photos").rename("moved"))
    assert get_labels() == ["CE + CMO", "CE + CMO + LA (τ=1)"]
