"""Load the model that the RUN argument and the correction options of evaluate, predict and export describe."""

import argparse
from typing import TYPE_CHECKING

from cmo_bench.errors import UserError
from cmo_bench.runs import RunDirectory

if TYPE_CHECKING:
    from cmo_bench.inference.evaluation_data import EvaluationData
    from cmo_bench.inference.trained_model import TrainedModel


def load_corrected_model(
    arguments: argparse.Namespace, is_evaluation: bool = False
) -> "tuple[TrainedModel, EvaluationData]":
    run = RunDirectory.open_finished(arguments.run)  # fails before the slow import of torch
    if arguments.root and not is_evaluation and "auto" not in (arguments.logit_adjust, arguments.tau_norm):
        raise UserError("This command reads the data at --root only to select a τ of auto. Remove --root.")

    from cmo_bench.inference.evaluation_data import EvaluationData
    from cmo_bench.inference.tau_search import resolve_corrections
    from cmo_bench.inference.trained_model import load_run

    model = load_run(run, device=arguments.device, trust=arguments.trust, config_directory=arguments.config_directory)
    data = EvaluationData(model, arguments.root)
    corrections = resolve_corrections(
        model, data, logit_adjust=arguments.logit_adjust, tau_norm=arguments.tau_norm, exclude_test_images=is_evaluation
    )
    return model.apply_corrections(corrections), data
