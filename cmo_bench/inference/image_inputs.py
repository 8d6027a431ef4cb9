"""Convert image paths and Pillow images to model inputs, with a run's evaluation preprocessing."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from torch import Tensor

from cmo_bench.deep_images import read_deep_image
from cmo_bench.engine.evaluation import get_evaluation_batch_size
from cmo_bench.engine.runtime import get_default_worker_count
from cmo_bench.errors import UserError
from cmo_bench.image_files import decode_image, find_images, to_rgb, wrap_image_errors
from cmo_bench.sources.decoding import DecodedBatch, DecodeRequest, DecodingPool
from cmo_bench.transforms.files import FileTransform

ImageInput = str | os.PathLike[str] | Image.Image
ImageInputs = ImageInput | Iterable[ImageInput]


def expand_image_inputs(images: ImageInputs) -> Iterator[str | Image.Image]:
    """Yield each Pillow image and file path of `images`, replacing a directory with the images under it."""
    for image in images if isinstance(images, Iterable) and not isinstance(images, str) else [images]:
        if isinstance(image, Image.Image):
            yield image
        elif isinstance(image, str | os.PathLike) and os.fspath(image):
            yield from find_images([Path(image).expanduser()])
        else:
            actual = "an empty string" if isinstance(image, str) else type(image).__name__
            raise UserError(f"images must be paths or Pillow images, got {actual}. For an array, use Image.fromarray.")


def iter_file_batches(
    paths: Iterable[str], path_count: int, transform: FileTransform, device: torch.device
) -> Iterator[DecodedBatch]:
    """Decode `paths` in order, in at most one worker process per full batch."""
    batch_size, encoded_paths = get_evaluation_batch_size(transform.size, device), map(os.fsencode, paths)

    def iter_requests() -> Iterator[DecodeRequest]:
        while batch_paths := list(itertools.islice(encoded_paths, batch_size)):
            yield DecodeRequest("", np.array(batch_paths))

    worker_count = min(get_default_worker_count(), path_count // batch_size)
    with closing(DecodingPool(transform, worker_count, device)) as pool:
        yield from pool.decode_batches(iter_requests())


def preprocess_pillow_image(image: Image.Image, transform: FileTransform, name: str) -> Tensor:
    """Return the uint8 input [H, W, 3] for `image`. An `UnreadableImageError` refers to it as `name`."""
    with wrap_image_errors(name):
        return transform.resize_for_evaluation(_convert_to_rgb(image, transform))


def _convert_to_rgb(image: Image.Image, transform: FileTransform) -> Image.Image:
    if isinstance(image, ImageFile.ImageFile) and image.fp and image.tile and image.tell() == 0:
        # Loading would keep the pixels in the caller's object, and truncate 16-bit color to 8 bits.
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        return decode_image(content, transform.apply_exif_and_alpha, transform.max_value)
    if image.mode == "La":  # Pillow converts this mode to no other
        image = image.convert("LA")
    max_value = transform.max_value
    if max_value is not None and image.mode.startswith(("I", "F")):
        deep_image = read_deep_image(cast(ImageFile.ImageFile, image), b"")  # these modes need no file content
        assert deep_image is not None
        deep_image = deep_image._replace(orientation=image.getexif().get(ExifTags.Base.Orientation, 1))
        image = deep_image.to_uint8(deep_image.infer_max_value() if max_value == "auto" else max_value)
    return to_rgb(image, transform.apply_exif_and_alpha)
