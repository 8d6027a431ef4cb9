"""Evaluate a finished run on its dataset or on the images at --root, optionally with post-hoc corrections."""

import argparse
import json
import logging
import sys

from cmo_bench.commands.arguments import CommandParser, make_output_path_parser
from cmo_bench.commands.model_options import load_corrected_model
from cmo_bench.errors import UserError
from cmo_bench.reporting.summary import describe_result, format_misclassifications
from cmo_bench.storage import write_file

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = CommandParser("evaluate", __doc__)
    parser.add_run_arguments()
    parser.add_argument("--json", action="store_true", help="print JSON with the keys of result.json")
    parser.add_argument(
        "--html",
        type=make_output_path_parser(".html", ".htm"),
        metavar="FILE.html",
        help="write an error analysis page",
    )
    parser.add_argument(
        "--test-distributions",
        action="store_true",
        help="add the top-1 accuracy under forward, uniform and backward class distributions (test prior unknown)",
    )
    parser.add_argument("--save", action="store_true", help="store the corrected scores as a row for report")
    arguments = parser.parse_run_arguments(argv)
    correction_name = _format_correction_name(arguments)
    if arguments.save and not correction_name:
        raise UserError("--save stores a post-hoc correction. Add --logit-adjust or --tau-norm.")
    if arguments.html:
        from cmo_bench.reporting.error_page import validate_page_path

        validate_page_path(arguments.html)
    model, evaluation_data = load_corrected_model(arguments, is_evaluation=True)
    labels = evaluation_data.dataset.test.labels
    if not len(labels):
        raise UserError(
            "The run trained on all these images (dataset.holdout=0). Pass other labeled images with --root."
        )
    if arguments.save and arguments.root and evaluation_data.dataset.fingerprint != model.run.read_metadata().data:
        raise UserError(f"--save needs the run's own data, and {arguments.root} holds other images.")

    from cmo_bench.inference.evaluation import evaluate_model
    from cmo_bench.inference.shifted_distributions import (
        build_distributions,
        format_distribution_scores,
        score_distributions,
    )

    distributions = []
    if arguments.test_distributions:  # rejects an incomplete test set before the forward passes
        distributions = build_distributions(model.shot_groups.class_counts, labels, model.class_names)
    evaluation = evaluate_model(model, evaluation_data.dataset)
    result, predictions = evaluation
    if arguments.save:
        log.info(f"Wrote {model.run.write_corrected_result(correction_name, result)}")
    if distributions:
        result["test_distributions"] = score_distributions(distributions, result["test"]["per_class"])
    if arguments.json:
        print(json.dumps(result))
    else:
        sections = [describe_result(result)]
        if distributions:
            sections.append(format_distribution_scores(result))
        sections.append(format_misclassifications(result, labels, predictions["test"].class_indices[:, 0]))
        print(*sections, sep="\n\n")
    if arguments.html:
        from cmo_bench.inference.error_analysis import analyze_errors
        from cmo_bench.reporting.error_page import render_error_page

        sys.stdout.flush()  # the label suspects can take minutes
        write_file(arguments.html, render_error_page(analyze_errors(model, evaluation_data, evaluation)))
        log.info(f"Wrote {arguments.html}")
    return 0


def _format_correction_name(arguments: argparse.Namespace) -> str:
    """Return a name such as tau_norm-1+logit_adjust-auto. With auto, seeds that select different τ share a row."""
    taus = {"tau_norm": arguments.tau_norm, "logit_adjust": arguments.logit_adjust}
    return "+".join(f"{name}-{str(tau).removesuffix('.0')}" for name, tau in taus.items() if tau is not None)
