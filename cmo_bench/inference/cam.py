"""The tiles of the `cam` figure: for each image or mixed pair, a row of inputs and then one row per class."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cmo_bench.errors import UserError, format_suggestion
from cmo_bench.inference.trained_model import TrainedModel
from cmo_bench.mixing.blend import Blend
from cmo_bench.mixing.paste import Cutout, Paste
from cmo_bench.models.activation_maps import compute_activation_map
from cmo_bench.reporting.image_grid import Tile

# The mix mode for each `augmentation.operation`. All others use "paste".
MIX_MODES_BY_OPERATION = {"blend": "blend", "remix": "blend", "cutout": "cutout"}


def build_cam_tiles(
    models: Sequence[TrainedModel], paths: Sequence[str], class_names: Sequence[str] | None, mix_mode: str | None
) -> list[Tile]:
    """Return the tiles in row-major order, with one column per model.

    Args:
        models: The models to compare.
        paths: The image files. With `mix_mode`, consecutive pairs of a background and a foreground.
        class_names: The classes to map. The default is the first model's prediction for each image.
        mix_mode: `paste`, `blend`, `cutout`, `own` for each model's training operation, or None for no mixing.
    """
    input_count = 2 if mix_mode else 1
    tiles: list[Tile] = []
    for start in range(0, len(paths), input_count):
        input_paths = paths[start : start + input_count]
        # All columns map the same classes, so that they are comparable.
        row_class_names = class_names or [
            models[0].class_names[label] for label in models[0].compute_logits(input_paths).argmax(1).tolist()
        ]
        columns = []
        for model in models:
            with model.activate():
                columns.append(_build_column_tiles(model, input_paths, row_class_names, mix_mode))
        tiles += [tile for row in zip(*columns, strict=True) for tile in row]
    return tiles


def _build_column_tiles(
    model: TrainedModel, paths: Sequence[str], class_names: Sequence[str], mix_mode: str | None
) -> list[Tile]:
    images = torch.stack([model.transform.load_evaluation_image(path) for path in paths])
    images, caption = images.permute(0, 3, 1, 2).to(model.runtime.device) / 255, Path(paths[0]).name
    if mix_mode == "own":
        mix_mode = MIX_MODES_BY_OPERATION.get(model.config.augmentation.operation, "paste")
    if mix_mode:
        images, caption = _mix_image_pair(images[:, None], mix_mode, model.config.transform.mean), f"input: {mix_mode}"
    pixels, probabilities = images[0].permute(1, 2, 0).cpu().numpy(), model.corrected_classifier(images).softmax(1)[0]
    tiles = [Tile(pixels, caption)]
    for class_name in class_names:
        if class_name not in model.class_names:
            suggestion = format_suggestion(class_name, model.class_names)
            raise UserError(f"{model.run.path} has no class {class_name}. {suggestion}")
        label = model.class_names.index(class_name)
        activation_map = compute_activation_map(model.classifier, images[0], label)
        low, high = activation_map.aminmax()
        heatmap = (activation_map - low) / (high - low).clamp_min(1e-12)
        tiles.append(Tile(pixels, f"{class_name}: {probabilities[label]:.0%}", heatmap.cpu().numpy()))
    return tiles


def _mix_image_pair(image_pair: Tensor, mix_mode: str, fill_color: Sequence[float]) -> Tensor:
    """Mix `image_pair` [2, 1, 3, H, W] at ratio 0.5: an even blend, or the right half pasted or filled."""
    image_size = image_pair.shape[-1]
    right_half_box = image_pair.new_tensor([[0, image_size, image_size // 2, image_size]])
    if mix_mode == "blend":
        return Blend()(image_pair, image_pair.new_tensor([0.5]))
    if mix_mode == "cutout":
        return Cutout(fill=fill_color).to(image_pair.device)(image_pair, right_half_box)
    return Paste()(image_pair, right_half_box[:, None])
