"""`load_run` and the methods of `TrainedModel`."""

import random
import re
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image
from support import (
    DIGITS_ARGV,
    PROJECT_DIRECTORY,
    create_scene,
    load_weights,
    read_csv,
    run_cli,
    save_scene,
    train_with_cli,
)

from cmo_bench.errors import UserError
from cmo_bench.inference.trained_model import load_run


@pytest.fixture(scope="module")
def model(digits_run):
    return load_run(digits_run, device="cpu")


def save_scenes(image_count):
    return [save_scene(Path("photos", f"{index:03}.png"), index, (16, 16)) for index in range(image_count)]


def assert_logits_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_documented_example_matches_predict_command(capsys):
    save_scenes(3)
    (example,) = re.findall(
        r"```python\n(.*?)```", (PROJECT_DIRECTORY / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL
    )
    namespace = {}
    exec(example, namespace)
    printed_rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    expected_rows = read_csv(run_cli("predict", Path(namespace["run_directory"]), "photos").stdout)
    assert printed_rows == [[row["path"], row["label"]] for row in expected_rows]
    assert (namespace["logits"].shape, namespace["features"].shape) == ((3, 10), (3, 64))


def test_predictions_logits_and_features_are_consistent_with_stored_head(model, digits_run):
    paths, weights = save_scenes(3), load_weights(digits_run)
    logits = model.compute_logits(paths)
    assert_logits_close(logits, model.extract_features(paths) @ weights["head.weight"][0].T + weights["head.bias"][0])
    expected = logits.softmax(1).topk(2)
    predictions = model.predict_images(paths, top=2)
    assert [list(map(int, prediction.labels)) for prediction in predictions] == expected.indices.tolist()
    assert [prediction.probability for prediction in predictions] == pytest.approx(expected.values[:, 0].tolist())


def test_mixed_inputs_keep_order_across_batches(model):
    paths = save_scenes(600)
    images = (Image.open(path).copy() if index % 2 else path for index, path in enumerate(paths))
    assert_logits_close(model.compute_logits(images), model.compute_logits("photos"))


def test_single_and_empty_inputs_keep_batch_dimension(model):
    (path,) = save_scenes(1)
    assert [model.predict_images(image)[0].path for image in (path, str(path), create_scene(0))] == [
        str(path),
        str(path),
        None,
    ]
    assert model.predict_images([]) == []
    assert (model.compute_logits([]).shape, model.extract_features([]).shape) == ((0, 10), (0, 64))


def test_generator_images_are_released_one_at_a_time(model):
    references = []

    def generate_images():
        for index in range(5):
            assert sum(reference() is not None for reference in references) <= 1
            image = create_scene(index)
            references.append(weakref.ref(image))
            yield image

    assert len(model.predict_images(generate_images())) == 5


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "I;16", "F"])
def test_pillow_image_matches_its_file_and_is_not_modified(model, mode):
    gray_pixels = np.array(create_scene(0).convert("L"))
    deep_pixels = {"I;16": gray_pixels.astype(np.uint16) * 16, "F": gray_pixels / np.float32(255)}
    image = Image.fromarray(deep_pixels[mode]) if mode in deep_pixels else create_scene(0).convert(mode)
    if mode.endswith("A"):
        image.putalpha(create_scene(1).convert("L"))
    exif, path = Image.Exif(), {"CMYK": "image.jpg", "F": "image.tif"}.get(mode, "image.png")
    exif[ExifTags.Base.Orientation] = 1 if mode == "F" else 6
    image.save(path, exif=exif)
    with Image.open(path) as unloaded_image, Image.open(path) as loaded_image:
        pixels = loaded_image.tobytes()
        logits = model.compute_logits([path, unloaded_image, loaded_image, loaded_image.copy()])
        assert (unloaded_image.tobytes(), loaded_image.tobytes(), loaded_image.size) == (pixels, pixels, image.size)
    assert_logits_close(logits, logits[:1].expand(4, -1))


def test_unloaded_deep_color_image_keeps_low_bits(model):
    tifffile.imwrite("deep.tif", np.array(create_scene(0)).astype(np.uint16) * 16, photometric="rgb")
    with Image.open("deep.tif") as image:
        assert_logits_close(model.compute_logits(image), model.compute_logits("deep.tif"))


def test_invalid_inputs_raise_errors_that_name_them(model):
    path = save_scene(Path("truncated.png"), 0)
    path.write_bytes(path.read_bytes()[:500])
    with Image.open(path) as truncated_image:
        for images, expected in [
            ([create_scene(0), path], "truncated.png"),
            (truncated_image, "truncated.png"),
            ("missing.png", "missing.png does not exist"),
            ([create_scene(0), Image.new("RGB", (0, 0))], "index 1"),
            (np.zeros((2, 8, 8, 3)), "got ndarray"),
            (None, "got NoneType"),
        ]:
            with pytest.raises(UserError, match=expected):
                model.predict_images(images)
    with pytest.raises(UserError, match="top must be a positive integer, got 0"):
        model.predict_images([], top=0)


def test_inference_preserves_process_state():
    run_directory = train_with_cli(*DIGITS_ARGV, "loss=ride")

    def get_process_state():
        generator_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generator_states, list(sys.path), torch.get_num_threads(), torch.is_grad_enabled()

    expected = get_process_state()
    model = load_run(run_directory, trust=True)
    features = model.extract_features([*save_scenes(1), create_scene(1)])
    assert get_process_state() == expected
    expert_count, _, feature_count = load_weights(run_directory)["head.weight"].shape
    assert (expert_count, features.shape) == (3, (2, 3 * feature_count))


def test_custom_model_loads_from_run_copy_only_with_trust():
    shutil.copytree(PROJECT_DIRECTORY / "examples/own_model", "custom")
    run_directory = train_with_cli("--config-dir", "custom", "dataset=digitslt", "model=small", "trainer.epochs=1")
    expected = load_run(run_directory, trust=True, config_directory="custom").compute_logits(create_scene(0))
    shutil.rmtree("custom")
    with pytest.raises(UserError, match="trust"):
        load_run(run_directory)
    assert torch.equal(load_run(run_directory, trust=True).compute_logits(create_scene(0)), expected)
    assert "small_net" not in sys.modules
