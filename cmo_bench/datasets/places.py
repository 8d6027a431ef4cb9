"""Places-LT (Liu et al., CVPR 2019): three split files that list images of Places365, in either directory layout."""

from pathlib import Path, PurePosixPath

from cmo_bench.datasets.dataset import Dataset
from cmo_bench.datasets.split_files import CLASSIFIER_BALANCING_URL, SplitFiles, read_listed_dataset
from cmo_bench.errors import MissingDataError

SPLIT_FILES_BY_TEST_DIRECTORY = {
    "val": SplitFiles(
        base_url=CLASSIFIER_BALANCING_URL,
        directory="Places_LT",
        files={
            "train": ("Places_LT_train.txt", "6392252f8ae867bc8a5e841cc1b29e5b8ef4b636"),
            "validation": ("Places_LT_val.txt", "b93a2ca58ccb7f3b671c176f395a70bf52c95533"),
            "test": ("Places_LT_test.txt", "e732e58b8aa718a2c1c11933375f5710652c2b93"),
        },
    ),
    "val_256": SplitFiles(
        base_url="https://raw.githubusercontent.com/hyperconnect/LADE/5db5d134720872620706025bc4dec8347ddc349b/data/",
        directory="Places_LT_v2",
        files={
            "train": ("Places_LT_train.txt", "1d608b558c25c271da75c06f1e5e3625a4ebcb79"),
            "validation": ("Places_LT_val.txt", "89c29c0973328f77d7a77a8b580634ce20acdc11"),
            "test": ("Places_LT_test.txt", "d43400ac9bc2275baa058456da40b20abb50b108"),
        },
        cache_subdirectory="Places_LT_v2",
    ),
}


def read_places(root: Path, download: bool) -> Dataset:
    for test_directory, split_files in SPLIT_FILES_BY_TEST_DIRECTORY.items():
        if (root / test_directory).is_dir():
            return read_listed_dataset(split_files, root, download, _get_class_name)
    raise MissingDataError(
        f"{root} has neither val/ nor val_256/. Get Places365-Standard from http://places2.csail.mit.edu, unpack it "
        "as train/<class>/ and val/, or as data_256/ and val_256/, and set dataset.root to their parent."
    )


def _get_class_name(directory: PurePosixPath) -> str:
    """Map both train/basketball_court-indoor and data_256/b/basketball_court/indoor to basketball_court-indoor."""
    return "-".join(directory.parts[2:]) if directory.is_relative_to("data_256") else directory.name
