"""ImageNet-LT (Liu et al., CVPR 2019): three split files that list images of ImageNet 2012."""

from pathlib import Path

from cmo_bench.datasets.dataset import Dataset
from cmo_bench.datasets.split_files import CLASSIFIER_BALANCING_URL, SplitFiles, read_listed_dataset
from cmo_bench.errors import MissingDataError

SPLIT_FILES = SplitFiles(
    base_url=CLASSIFIER_BALANCING_URL,
    directory="ImageNet_LT",
    files={
        "train": ("ImageNet_LT_train.txt", "a063f095fcd475db4cf8b0658c4b73955535bbf9"),
        "validation": ("ImageNet_LT_val.txt", "3ed3188b2f44829ce2dec1cc27040d8d40984088"),
        "test": ("ImageNet_LT_test.txt", "76a2fb9749d6cd29e765cc4f8c270f2504131e2f"),
    },
)


def read_imagenet(root: Path, download: bool) -> Dataset:
    if not (root / "val").is_dir():
        raise MissingDataError(
            f"{root} has no val/ directory. Get ILSVRC 2012 from https://image-net.org, unpack it as "
            "train/<class>/*.JPEG and val/ (flat or by class), and set dataset.root to their parent."
        )
    return read_listed_dataset(SPLIT_FILES, root, download, lambda directory: directory.name)
