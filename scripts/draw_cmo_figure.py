"""Draw the README's figure of CMO: a background, a foreground, and the image that `Paste` mixes from them.

docs/images/cmo.jpg uses two photos from scikit-image's skimage/data directory: chelsea.png (Stefan van der Walt, CC0)
and rocket.jpg (SpaceX, public domain).

    python scripts/draw_cmo_figure.py chelsea.png rocket.jpg --labels cat rocket --seed 1141
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from cmo_bench.mixing import MixContext
from cmo_bench.mixing.paste import Paste
from cmo_bench.reporting.figures import create_figure

HEIGHT, WIDTH = 200, 280  # of each image, in pixels
BOX_COLOR = "#E69F00"


def read_image(path: Path) -> Tensor:
    with Image.open(path) as image:
        return to_tensor(ImageOps.fit(image.convert("RGB"), (WIDTH, HEIGHT)))


def draw_figure(images: Tensor, labels: Sequence[str], seed: int, output_path: Path) -> None:
    """Mix `images` [2, 3, H, W], the background and the foreground, with the box that `seed` samples."""
    mixer = Paste()
    context = MixContext(step_indices=np.array([0]), is_mixed=np.array([True]), height=HEIGHT, width=WIDTH)
    boxes, fractions = mixer.sample_params(np.random.default_rng(seed), context)
    mixed_image = mixer(images[:, None], torch.from_numpy(boxes))[0]
    top, bottom, left, right = boxes[0, 0]
    mixed_label = " + ".join(f"{fraction:.2f} {label}" for fraction, label in zip(fractions[:, 0], labels, strict=True))
    panels = [
        (images[0], "Background: common class", labels[0]),
        (images[1], "Foreground: rare class", labels[1]),
        (mixed_image, "CMO training image", mixed_label),
    ]
    with create_figure(9, 2.75) as figure:
        figure.set_layout_engine("constrained", w_pad=0.09)
        all_axes = figure.subplots(1, len(panels))
        for axes, (image, title, label) in zip(all_axes, panels, strict=True):
            axes.imshow(image.permute(1, 2, 0), extent=(0, WIDTH, HEIGHT, 0))
            axes.set_title(title, fontsize=13, fontweight="bold")
            axes.set_xlabel(f"Label: {label}", fontsize=13)
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes in all_axes[1:]:
            outline = Rectangle((left, top), right - left, bottom - top, fill=False, color=BOX_COLOR, linewidth=2)
            axes.add_patch(outline).set(clip_on=False, in_layout=False)
        figure.savefig(output_path, dpi=100, pil_kwargs={"quality": 92, "subsampling": 0})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("background", type=Path, help="a photo of the common class")
    parser.add_argument("foreground", type=Path, help="a photo of the rare class")
    parser.add_argument("--labels", nargs=2, required=True, metavar=("COMMON", "RARE"), help="the two class names")
    parser.add_argument("--seed", type=int, default=0, help="the seed that samples the box")
    parser.add_argument("--output", type=Path, default=Path("docs/images/cmo.jpg"))
    arguments = parser.parse_args()
    images = torch.stack([read_image(arguments.background), read_image(arguments.foreground)])
    draw_figure(images, arguments.labels, arguments.seed, arguments.output)


if __name__ == "__main__":
    main()
