"""Export a run's model as one file that includes its normalization and class names, for any batch size."""

import importlib.util

from cmo_bench.commands.arguments import CommandParser, make_output_path_parser
from cmo_bench.commands.model_options import load_corrected_model
from cmo_bench.errors import UserError


def main(argv: list[str]) -> int:
    parser = CommandParser("export", __doc__)
    parser.add_run_arguments(device=False)
    parser.add_argument(
        "--output", required=True, type=make_output_path_parser(".onnx", ".pt2"), metavar="FILE.onnx|FILE.pt2"
    )
    arguments = parser.parse_run_arguments(argv)
    if arguments.output.suffix == ".onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError("ONNX needs an optional extra. In the project directory, run: pip install '.[onnx]'")
    model, _ = load_corrected_model(arguments)

    from cmo_bench.inference.export import build_export_metadata, export_model

    max_difference = export_model(model, arguments.output)
    image_size, preprocessing = model.transform.size, build_export_metadata(model)["preprocessing"]
    print(
        f"Wrote {arguments.output}. Its logits are within {max_difference:.1e} of the run's.\n"
        f"Input: float32 RGB [batch, 3, {image_size}, {image_size}] in 0–1. Preprocessing: {preprocessing}"
    )
    return 0
