from support import (
    DIGITS_ARGV,
    FILES_ARGV,
    assert_same_scores,
    assert_same_weights,
    create_image_directory,
    get_error_message,
    read_result,
    run_cli,
    run_with_torchrun,
    train_with_cli,
)


def test_two_rank_weights_match_single_rank():
    # 405 images leave a last batch of one.
    argv = (
        *DIGITS_ARGV,
        "loss=ldam",
        "reweight=cb",
        "augmentation=cutmix",
        "trainer.batch_size=101",
        "optimizer.lr=0.002",
    )
    single_rank_run, multi_rank_run = train_with_cli(*argv), run_with_torchrun(2, *argv)
    assert_same_weights(single_rank_run, multi_rank_run, tolerance=2e-6)
    assert single_rank_run.parent.name == multi_rank_run.parent.name
    assert read_result(multi_rank_run)["test"]["per_class"] == read_result(single_rank_run)["test"]["per_class"]
    assert read_result(multi_rank_run)["environment"]["world_size"] == 2


def test_empty_shards_match_single_rank():
    create_image_directory("photos/train", {"a": 7, "b": 3})
    create_image_directory("photos/test", {"a": 2, "b": 1}, first_seed=20)
    argv = (
        "dataset=folder",
        "dataset.root=photos",
        *FILES_ARGV,
        "trainer.batch_size=8",
        "trainer.epochs=3",
        "reweight=cb",
    )
    single_rank_run, multi_rank_run = train_with_cli(*argv), run_with_torchrun(4, *argv)
    assert_same_weights(single_rank_run, multi_rank_run, tolerance=2e-6)
    assert_same_scores(read_result(multi_rank_run)["test"], read_result(single_rank_run)["test"])


def test_batchnorm_on_two_ranks_scores_the_saved_model():
    directory = run_with_torchrun(2, *DIGITS_ARGV, "model.norm=true", "trainer.epochs=5")
    assert f"overall {read_result(directory)['test']['macro']:.2f}" in run_cli("evaluate", directory, "--trust").stdout


def test_sweep_under_torchrun_raises_error(monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "cannot run under torchrun" in get_error_message("-m", *DIGITS_ARGV, "seed=0,1")
