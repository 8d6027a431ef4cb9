"""Export a trained model as an ONNX or torch.export file, and verify the file's logits before it is renamed."""

import contextlib
import copy
import dataclasses
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from cmo_bench.errors import UserError, format_error_summary
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.storage import replace_atomically

VERIFIED_BATCH_SIZES = (1, 5)
RELATIVE_TOLERANCE = 1e-3  # relative to the largest absolute logit

Metadata = dict[str, str]


def build_export_metadata(model: TrainedModel) -> Metadata:
    """Return the JSON strings that are stored in the exported file."""
    return {
        "class_names": json.dumps(model.class_names),
        "preprocessing": json.dumps(model.transform.describe_preprocessing()),
        "corrections": json.dumps(dataclasses.asdict(model.corrections)),
        "temperature": json.dumps(model.temperature),  # the exported logits are already divided by it
    }


def export_model(model: TrainedModel, output_path: Path) -> float:
    """Write `model` to a .onnx or .pt2 `output_path`. Return the largest logit difference between the two."""
    classifier = copy.deepcopy(model.corrected_classifier).cpu().to(memory_format=torch.contiguous_format)
    image_shape, generator = (3, model.transform.size, model.transform.size), torch.Generator().manual_seed(0)
    write_program = _write_onnx if output_path.suffix == ".onnx" else _write_pt2
    with model.activate(), replace_atomically(output_path) as temporary_path, warnings.catch_warnings(action="ignore"):
        try:
            example_images = torch.rand(2, *image_shape, generator=generator)
            program = torch.export.export(classifier, (example_images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
            run_exported_model = write_program(program, build_export_metadata(model), temporary_path)
        except RuntimeError as error:
            raise UserError(f"This model cannot be exported: {format_error_summary(error)}") from None
        max_difference = 0.0
        for batch_size in VERIFIED_BATCH_SIZES:
            images = torch.rand(batch_size, *image_shape, generator=generator)
            expected_logits = classifier(images)
            difference = float((run_exported_model(images) - expected_logits).abs().max())
            if not difference <= RELATIVE_TOLERANCE * max(float(expected_logits.abs().max()), 1):  # true for NaN too
                raise UserError(f"The exported logits differ from the run's by {difference:.3g}. Nothing was written.")
            max_difference = max(max_difference, difference)
    return max_difference


def _write_pt2(program: torch.export.ExportedProgram, metadata: Metadata, path: Path) -> Callable[[Tensor], Tensor]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # contains local file paths
    buffer = io.BytesIO()  # torch's file writer aborts the process on a full disk
    torch.export.save(program, buffer, extra_files=metadata)
    path.write_bytes(buffer.getbuffer())
    return torch.export.load(path).module()


def _write_onnx(program: torch.export.ExportedProgram, metadata: Metadata, path: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    with _set_log_level("torch.onnx", logging.ERROR):
        onnx_program = torch.onnx.export(program, input_names=["images"], output_names=["logits"], verbose=False)
    assert onnx_program is not None
    graph = onnx_program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # contains local file paths
    onnx_program.rename_axes({str(next(iter(graph.inputs[0].shape or ()))): "batch"})
    onnx_program.model.metadata_props.update(metadata)
    onnx_program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@contextlib.contextmanager
def _set_log_level(logger_name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
