"""Measure near-duplicate grouping on a directory of distinct photos: recall, false links, time and memory."""

import argparse
import io
import time
import tracemalloc
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tabulate import tabulate

from cmo_bench.datasets.near_duplicates import DECODE_SIZE, compute_signature, group_near_duplicates
from cmo_bench.image_files import find_images

RNG = np.random.default_rng(0)
Signatures = NDArray[np.uint8]


def load_photo(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def resize_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)))


def recompress_image(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    decoded = Image.open(buffer)
    decoded.draft("RGB", (DECODE_SIZE, DECODE_SIZE))
    return decoded.convert("RGB")


def crop_image(image: Image.Image, left: float, top: float, side_fraction: float = 0.95) -> Image.Image:
    """`left`, `top` and `side_fraction` are fractions of the image's width and height."""
    width, height = image.size
    return image.crop((left * width, top * height, (left + side_fraction) * width, (top + side_fraction) * height))


def roll_image(image: Image.Image, fraction: float) -> Image.Image:
    shift = round(image.height * fraction), round(image.width * fraction)
    return Image.fromarray(np.roll(np.asarray(image), shift, (0, 1)))


def add_noise(image: Image.Image, gain: float = 1.0) -> Image.Image:
    noise = 5 * RNG.standard_normal((image.height, image.width, 3), np.float32)
    return Image.fromarray((gain * np.asarray(image, np.float32) + noise).clip(0, 255).astype(np.uint8))


PAIR_MAKERS: dict[str, Callable[[Image.Image], tuple[Image.Image, Image.Image]]] = {
    "resized 0.25x": lambda photo: (photo, resize_image(photo, 0.25)),
    "resized 2x": lambda photo: (photo, resize_image(photo, 2)),
    "JPEG quality 30": lambda photo: (photo, recompress_image(photo, 30)),
    "resized 0.25x, JPEG quality 30": lambda photo: (photo, recompress_image(resize_image(photo, 0.25), 30)),
    "cropped by 5%": lambda photo: (photo, crop_image(photo, 0, 0)),
    "shifted by 2% on both axes": lambda photo: (crop_image(photo, 0, 0), crop_image(photo, 0.02, 0.02)),
    "shifted by 5% on both axes": lambda photo: (crop_image(photo, 0, 0), crop_image(photo, 0.05, 0.05)),
    "rolled by 4%, noise, 10% brighter": lambda photo: (photo, add_noise(roll_image(photo, 0.04), 1.1)),
}


def stack_signatures(images: Iterable[Image.Image]) -> Signatures:
    return np.stack([np.frombuffer(compute_signature(image), np.uint8) for image in images])


def sample_crop(photo: Image.Image) -> Image.Image:
    side_fraction = RNG.uniform(0.2, 0.7)
    left, top = RNG.uniform(0, 1 - side_fraction, 2)
    return crop_image(photo, left, top, side_fraction)


def measure_recall(pairs: Signatures, distractors: Signatures) -> str:
    """`pairs` alternates an image and its copy."""
    groups = group_near_duplicates(np.vstack([pairs, distractors]))[: len(pairs)]
    return f"{np.mean(groups[::2] == groups[1::2]):.1%}"


def measure_cost(signatures: Signatures) -> tuple[str, str]:
    """Return the CPU time, and the peak allocation from a second call, since tracing slows it."""
    start_time = time.process_time()
    group_near_duplicates(signatures)
    seconds = time.process_time() - start_time
    tracemalloc.start()
    group_near_duplicates(signatures)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.1f} s", f"{peak_bytes / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, metavar="DIRECTORY", help="searched recursively")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000], help="image counts to time")
    options = parser.parse_args()
    paths = [Path(path) for path in find_images([options.photos])]
    photos = [load_photo(path) for path in paths]

    groups = group_near_duplicates(stack_signatures(photos))
    group_sizes = np.bincount(groups)
    print(f"Distinct photos joined: {np.mean(group_sizes[groups] > 1):.2%} of {len(photos)}")
    for group in np.flatnonzero(group_sizes > 1):
        print(" ", *(paths[index] for index in np.flatnonzero(groups == group)))

    crops = stack_signatures(sample_crop(photos[index % len(photos)]) for index in range(max(options.counts)))
    distractors = crops[: min(options.counts)]
    rate_rows = []
    for name, make_pair in PAIR_MAKERS.items():
        pairs = stack_signatures(image for photo in photos for image in make_pair(photo))
        rate_rows.append((name, measure_recall(pairs, crops[:0]), measure_recall(pairs, distractors)))
    print("\n" + tabulate(rate_rows, ("copy", "caught", f"among {len(distractors):,} crops"), "github"))

    scene = photos[0].resize((32, 32))
    workloads = {
        "random crops": crops,
        "noisy copies of one photo": stack_signatures(add_noise(scene) for _ in crops),
        "flat colors": stack_signatures(Image.new("RGB", (32, 32), int(RNG.integers(2**24))) for _ in crops),
    }
    cost_rows = [
        (name, f"{count:,}", *measure_cost(signatures[:count]))
        for name, signatures in workloads.items()
        for count in options.counts
    ]
    print("\n" + tabulate(cost_rows, ("images", "count", "CPU time", "peak memory"), "github"))


if __name__ == "__main__":
    main()
