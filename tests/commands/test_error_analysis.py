"""The printed score, `evaluate --html`, and the label conflicts of `check`."""

import base64
import html
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support import (
    FILES_ARGV,
    create_image_directory,
    get_error_message,
    read_csv,
    read_result,
    run_cli,
    train_with_cli,
)

from cmo_bench.metrics import compute_macro_interval

DIRECTORY_OVERRIDES = ("dataset=folder", "dataset.root=photos", *FILES_ARGV)


def render_page_sections(*argv):
    run_cli("evaluate", *argv, "--trust", "--html", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    return dict(re.findall(r'<section id="(\w+)">(.*?)</section>', page, re.DOTALL))


def parse_table_rows(section):
    rows = [re.findall("<td[^>]*>(.*?)</td>", row) for row in section.split("<tr>")]
    return [[html.unescape(cell) for cell in row] for row in rows if len(row) > 1]


def parse_image_names(section):
    return [html.unescape(name) for name in re.findall("<code>(.*?)</code>", section)]


def read_label_columns(run_directory):
    rows = read_csv((run_directory / "predictions.csv").read_text())
    return [row["label"] for row in rows], [row["prediction"] for row in rows]


@pytest.mark.parametrize(
    ("image_counts", "accuracy"), [([3, 3], 0.8), ([5] * 10, 0.97), ([1] * 300, 0.3), ([200, 50, 10, 2, 1], 0.8)]
)
def test_interval_covers_true_accuracy(image_counts, accuracy):
    samples = np.random.default_rng(0).binomial(image_counts, accuracy, (200, len(image_counts))) / image_counts
    lows, highs = np.transpose([compute_macro_interval(100 * sample, image_counts) for sample in samples])
    assert np.mean((lows <= 100 * accuracy) & (100 * accuracy <= highs)) >= 0.92


def test_interval_matches_binomial_interval():
    expected = 100 * np.array(binomtest(1600, 2000).proportion_ci())
    assert compute_macro_interval([80] * 10 + [None], [200] * 10 + [0]) == pytest.approx(expected, abs=0.2)
    low, high = compute_macro_interval([100] * 10, [5] * 10)
    assert 80 < low < 100 * binomtest(50, 50).proportion_ci().low
    assert high == 100


def test_summary_has_image_count_interval_and_zero_recall_classes():
    for index, (split, count) in enumerate({"train": 4, "val": 2, "test": 3}.items()):
        create_image_directory(f"photos/{split}", {"=a": count, "b": count}, first_seed=10 * index)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    result = read_result(run_directory)
    test_line = "95% interval {:.2f} to {:.2f}, from 6 images".format(*result["macro_intervals"]["test"])
    assert test_line in run_cli(*DIRECTORY_OVERRIDES).stdout
    assert test_line in run_cli("evaluate", run_directory, "--trust").stdout
    validation_output = run_cli(*DIRECTORY_OVERRIDES, "--split", "validation").stdout
    assert re.findall(r"from (\d+) images", validation_output) == ["4"]

    del result["macro_intervals"], result["image_counts"]  # as in a run of an earlier release
    result["validation"]["per_class"] = [50, 0]
    (run_directory / "result.json").write_text(json.dumps(result))
    validation_output, test_output = run_cli(*DIRECTORY_OVERRIDES).stdout.split("\ntest:")
    assert test_line in test_output
    assert validation_output.endswith("zero recall: b")


def test_page_matches_scikit_learn(digits_run):
    sections, (labels, predictions) = render_page_sections(digits_run), read_label_columns(digits_run)
    result = read_result(digits_run)
    precision, recall, f1, support = precision_recall_fscore_support(labels, predictions, zero_division=np.nan)
    actual = [
        [float(cell.replace("n/a", "nan")) for cell in row] for row in sorted(parse_table_rows(sections["classes"]))
    ]
    expected = np.transpose([range(10), 100 * precision, 100 * recall, 100 * f1, support, result["class_counts"]])
    np.testing.assert_allclose(actual, expected, atol=0.006)
    counts = [[int(cell or 0) for cell in row] for row in parse_table_rows(sections["confusion"])]
    assert counts == confusion_matrix(labels, predictions).tolist()

    bins = np.array(re.findall(r"(\d+) images: mean probability (.*)%, accuracy (.*)%", sections["calibration"]), float)
    assert bins[:, 0] @ abs(bins[:, 1] - bins[:, 2]) / len(labels) == pytest.approx(result["test"]["ece"], abs=0.02)
    rows = read_csv((digits_run / "predictions.csv").read_text())
    mistakes = sorted((-float(row["probability"]), row["image"]) for row in rows if row["label"] != row["prediction"])
    assert set(parse_image_names(sections["mistakes"])) == {f"image {name}" for _, name in mistakes[:24]}
    assert len(parse_image_names(sections["suspects"])) == 24


def test_page_stores_large_matrix_sparsely():
    counts = {f"class{index}": 2 + index % 2 for index in range(30)}
    create_image_directory("photos/train", counts)
    create_image_directory("photos/test", dict.fromkeys(counts, 2), first_seed=100)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    section = render_page_sections(run_directory)["confusion"]
    matrix = json.loads(re.search('id="matrix-data">(.*)</script>', section)[1])
    expected = confusion_matrix(*read_label_columns(run_directory), labels=matrix["names"])
    assert matrix["counts"] == expected[matrix["rows"], matrix["columns"]].tolist()
    assert len(matrix["counts"]) == np.count_nonzero(expected)
    assert [sum(int(cell or 0) for cell in row) for row in parse_table_rows(section)] in ([2] * 19, [2] * 20)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_page_escapes_names_and_finds_swapped_label():
    markup_name, undecodable_name = '<img src="x">&amp;', os.fsdecode(b"caf\xe9")
    rng = np.random.default_rng(0)
    for split, count in {"train": 15, "test": 3}.items():
        for name, color in {markup_name: (200, 20, 20), undecodable_name: (20, 20, 200)}.items():
            Path("photos", split, name).mkdir(parents=True)
            for index in range(count):
                pixels = (color + rng.integers(40, size=(16, 16, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(Path("photos", split, name, f"{index}.png"))
    swapped_path = Path("photos/train", markup_name, "0.png").rename(Path("photos/train", undecodable_name, "<b>.png"))
    sections = render_page_sections(train_with_cli(*DIRECTORY_OVERRIDES), "--logit-adjust", "1")
    assert {row[0] for row in parse_table_rows(sections["classes"])} == {markup_name, r"caf\xe9"}
    assert parse_image_names(sections["suspects"])[0] == r"train/caf\xe9/<b>.png"
    thumbnail = base64.b64decode(re.search('base64,(.*?)"', sections["suspects"])[1])
    assert Image.open(io.BytesIO(thumbnail)).tobytes() == Image.open(swapped_path).tobytes()
    page = Path("page.html").read_text(encoding="utf-8")
    assert "with --logit-adjust 1" in page
    assert all(url.startswith(("data:", "#")) for url in re.findall('(?:src|href)="(.*?)"', page))


def test_page_reports_unavailable_training_images():
    create_image_directory("photos", {"a": 8, "b": 6})
    create_image_directory("new", {"a": 2, "b": 2}, first_seed=40)
    run_directory = train_with_cli(*DIRECTORY_OVERRIDES)
    suspect_names = parse_image_names(render_page_sections(run_directory, "--root", "new")["suspects"])
    assert len(suspect_names) == sum(read_result(run_directory)["class_counts"])
    shutil.move("photos", "moved")
    assert parse_image_names(render_page_sections(run_directory, "--root", "moved")["suspects"]) == suspect_names
    sections = render_page_sections(run_directory, "--root", "new")
    assert "training images are not available" in sections["suspects"]
    assert "on 4 test images" in sections["score"]


def test_page_does_not_overwrite_other_files(digits_run):
    Path("labels.html").write_text("path,label\n")
    assert "did not write it" in get_error_message("evaluate", digits_run, "--html", "labels.html")
    assert Path("labels.html").read_text() == "path,label\n"
    assert "must end in .html" in get_error_message("evaluate", digits_run, "--html", digits_run / "result.json")


def test_check_lists_identical_images_with_different_labels():
    create_image_directory("photos/train", {"a": 4, "b": 3})
    create_image_directory("photos/test", {"a": 1, "b": 1}, first_seed=10)
    for source, target in {
        "a/0.jpg": "train/b/copy.jpg",
        "a/1.jpg": "test/b/copy.jpg",
        "a/2.jpg": "test/a/copy.jpg",
    }.items():
        shutil.copy(Path("photos/train", source), Path("photos", target))
    assert run_cli("check", *DIRECTORY_OVERRIDES).stdout.splitlines() == [
        "Identical images with different labels:",
        "  train/a/0.jpg (train): a",
        "  train/b/copy.jpg (train): b",
        "Identical images with different labels:",
        "  train/a/1.jpg (train): a",
        "  test/b/copy.jpg (test): b",
        "All 10 images can be read.",
    ]
