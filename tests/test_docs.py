"""The examples in the README and docs, run as they stand."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from support import PROJECT_DIRECTORY, compose_config, read_csv, read_result, run_cli, train_with_cli
from torch import nn
from torch.utils.data import TensorDataset

from cmo_bench.api import CMO, CrossEntropy, class_balanced_weights
from cmo_bench.config.identity import build_recipe
from cmo_bench.jobs import read_dataset

EXTENDING = (PROJECT_DIRECTORY / "docs" / "extending.md").read_text(encoding="utf-8")


def test_readme_loop_learns():
    (example,) = re.findall(
        r"```python\n(.*?)```", (PROJECT_DIRECTORY / "README.md").read_text(encoding="utf-8"), re.DOTALL
    )
    digits = read_dataset(compose_config("dataset=digitslt").dataset)
    dataset = TensorDataset(torch.from_numpy(digits.train.pixels) / 255, torch.from_numpy(digits.train.labels))
    dataset.targets = digits.train.labels.tolist()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10))
    variables = {"dataset": dataset, "model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    for _ in range(15):
        exec(example, variables)
    assert (model(torch.from_numpy(digits.test.pixels) / 255).argmax(1).numpy() == digits.test.labels).mean() > 0.7


def test_cmo_weights_labels_by_area_without_mutating_inputs():
    cmo = CMO([0] * 90 + [1] * 10, prob=1, seed=3)
    assert np.mean([index >= 90 for _ in range(30) for index in cmo.sampler]) == pytest.approx(0.5, abs=0.03)
    background, foreground = ((torch.full((4, 3, 20, 30), float(label)), torch.full((4,), label)) for label in (0, 1))
    images, target = cmo(background, foreground, class_weights=class_balanced_weights(cmo.class_counts))
    fraction, logits = images.mean(), torch.tensor([[0.8, 0.2]] * 4).log()
    assert 0 < fraction < 1
    assert not background[0].any()
    torch.testing.assert_close(
        CrossEntropy(cmo.class_counts)(logits, target), -(1 - fraction) * logits[0, 0] - fraction * logits[0, 1]
    )
    assert not cmo(background, foreground, mix=False)[0].any()


@pytest.mark.parametrize("path", ["own_loss/poly_loss.py", "own_method/consistency.py", "own_mixer/saliency_mix.py"])
def test_documentation_shows_example_source(path):
    assert (PROJECT_DIRECTORY / "examples" / path).read_text(encoding="utf-8") in EXTENDING


def test_documented_commands_lead_to_results_table():
    shutil.copytree(PROJECT_DIRECTORY / "examples", "examples")
    for line in re.findall(r"^cmo-bench (.*)", EXTENDING, re.MULTILINE):
        argv = shlex.split(line.replace("seed=0,1,2", "seed=0"))
        if argv[0] == "report":
            table_rows = [row for row in run_cli(*argv).stdout.splitlines() if row.endswith(r"\\")]
        else:
            run_cli(*argv, "trainer.epochs=1", "trainer.batch_size=128", "trainer.device=cpu")
    assert [row.split("&")[1].strip() for row in table_rows] == ["method", "supervised", "consistency"]


def test_custom_loss_example_reduces_to_cross_entropy():
    argv = ("--config-dir", PROJECT_DIRECTORY / "examples/own_loss", "dataset=digitslt", "trainer.epochs=1")
    first_losses = [
        float(read_csv((train_with_cli(*argv, *overrides) / "metrics.csv").read_text())[0]["loss"])
        for overrides in (["loss=poly"], ["loss=poly", "loss.epsilon=0"], ["loss=ce"])
    ]
    assert first_losses[0] > first_losses[1] == pytest.approx(first_losses[2], rel=0.02)


def test_custom_model_example_trains_and_evaluates():
    config_option = ("--config-dir", PROJECT_DIRECTORY / "examples/own_model")
    run_directory = train_with_cli(
        *config_option, "dataset=digitslt", "model=small", "model.width=8", "trainer.epochs=2"
    )
    result = read_result(run_directory)
    assert result["parameters"] == (27 + 1) * 8 + (200 + 1) * 16 + 17 * 10
    assert f"{result['test']['macro']:.2f}" in run_cli("evaluate", run_directory, "--trust", *config_option).stdout


def test_documentation_links_resolve():
    for page in [PROJECT_DIRECTORY / "README.md", *PROJECT_DIRECTORY.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )


def test_documented_tables_match_report_output(monkeypatch):
    monkeypatch.chdir(PROJECT_DIRECTORY)
    pages = "".join(path.read_text(encoding="utf-8") for path in PROJECT_DIRECTORY.glob("docs/*.md"))
    commands = re.findall(r"^cmo-bench (report results/.* markdown)$", pages, re.MULTILINE)
    assert len(commands) == len(list(PROJECT_DIRECTORY.glob("results/*")))
    for command in commands:
        assert run_cli(*command.split()).stdout.strip() in pages


def test_best_recipe_equals_search_run_with_highest_validation_accuracy():
    run_directory = max(
        PROJECT_DIRECTORY.glob("results/search/*/seed0"), key=lambda path: read_result(path)["validation"]["macro"]
    )
    stored_recipe = json.loads((run_directory / "run.json").read_text())["recipe"]
    assert build_recipe(compose_config("experiment=best")) == stored_recipe
