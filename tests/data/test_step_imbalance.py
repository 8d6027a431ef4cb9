"""dataset.imbalance_profile=step through training, a second stage and a report."""

from support import DIGITS_ARGV, compose_config, read_csv, read_result, run_cli, train_with_cli

from cmo_bench.config.identity import build_recipe


def test_exponential_profile_is_omitted_from_the_recipe():
    assert "dataset.imbalance_profile" not in build_recipe(compose_config("dataset.imbalance_profile=exponential"))


def test_step_run_reports_its_empty_group_and_second_stage_inherits_the_profile():
    run = train_with_cli(*DIGITS_ARGV, "dataset.imbalance_profile=step")
    second_stage = train_with_cli(
        "experiment=lws", f"source={run}", "trainer.epochs=1", "trainer.device=cpu", "--trust"
    )
    for result in (read_result(run), read_result(second_stage)):
        assert result["class_counts"] == [120] * 5 + [6] * 5
        assert result["test"]["medium"] is None
    assert "medium n/a" in run_cli("evaluate", run, "--trust").stdout
    train_with_cli(*DIGITS_ARGV)
    rows = read_csv(run_cli("report", "runs", "--format=csv").stdout)
    assert [row["dataset.imbalance_profile"] for row in rows].count("step") == 2
    assert len(rows) == 3
