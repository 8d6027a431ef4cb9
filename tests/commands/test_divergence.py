from pathlib import Path

import pytest
import torch
from support import DIGITS_ARGV, compose_config, get_error_message, invoke_cli, read_csv, read_result, run_cli

from cmo_bench import build
from cmo_bench.engine.divergence import detect_divergence
from cmo_bench.engine.runtime import Runtime
from cmo_bench.jobs import read_dataset

BASE_ARGV = (*DIGITS_ARGV, "trainer.epochs=3")


def test_diverged_run_is_marked_and_fails_on_rerun():
    for _ in range(2):
        assert "Lower optimizer.lr" in get_error_message(*BASE_ARGV, "optimizer.lr=10")
    (run_directory,) = Path().glob("runs/*/*/seed0")
    assert read_result(run_directory)["diverged"] is True
    assert run_cli(*BASE_ARGV, "optimizer.lr=10", "--list").stdout.endswith("# diverged\n")

    result = invoke_cli("-m", *BASE_ARGV, "optimizer.lr=1e-9,10", "--format", "csv")
    assert result.exit_status == 1
    assert "Lower optimizer.lr" in result.stderr
    assert [(row["n"], "diverged" in row["notes"]) for row in read_csv(result.stdout)] == [
        ("1", False),
        ("0", True),
    ]


@pytest.mark.parametrize(
    ("loss", "initial_loss", "epoch_losses", "expected"),
    [
        pytest.param("ce", 6.4, [82, 446, 350], True, id="explosion"),
        pytest.param("ce", None, [82, 446, 350], True, id="checkpoint without an initial loss"),
        # The entropy of the Digits-LT labels is 1.93, below the 2.30 of uniform logits.
        pytest.param("ce", 2.3, [2.2, 5000, 2.0, 1.94], True, id="only the label frequencies after a spike"),
        pytest.param("ce", 2.3, [2.2, 5000, 2.0, 1.5], False, id="recovered spike"),
        pytest.param("ce", 2.3, [2.3, 2.4, 2.3], False, id="weak"),
        pytest.param("ce", 40, [39, 38, 37], False, id="high initial loss"),
        pytest.param("ldam", None, [19, 16, 13], False, id="LDAM starts high"),
        pytest.param("ldam", 15.3, [22, 23, 24, 23, 23, 22, 23, 24, 17, 16], True, id="LDAM saturates"),
        pytest.param("ldam", 21.7, [21, 23, 24, 23, 23, 22, 23, 24, 22, 21], False, id="LDAM stays at its start"),
        pytest.param("ride", None, [52, 37, 34, 38], False, id="RIDE rises with DRW"),
        pytest.param("ride", 50, [40, 5, -3, -8], False, id="negative"),
        pytest.param("ib", 2.3, [2.2, 2.0, 1.5, 58, 70, 60], False, id="IB changes scale"),
        pytest.param("ib", 2.3, [2.2, 2.0, 1.5, 58, 70, 900], True, id="IB explodes in its second phase"),
        pytest.param("ib", 2.3, [2.4, 2.5, 2.3, 5e9, 1e10, 5e9], True, id="IB with zero features"),
    ],
)
def test_detect_divergence_classifies_loss_history(loss, initial_loss, epoch_losses, expected):
    config = compose_config("dataset=digitslt", "model=tiny", f"loss={loss}", f"trainer.epochs={len(epoch_losses)}")
    trainer = build.build_trainer(config, read_dataset(config.dataset), Runtime(device=torch.device("cpu")))
    trainer.initial_loss = initial_loss
    assert detect_divergence(trainer, epoch_losses) is expected
