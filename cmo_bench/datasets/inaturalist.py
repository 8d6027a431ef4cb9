"""iNaturalist 2018 (Van Horn et al., CVPR 2018). Its val split is the test set."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cmo_bench.datasets.dataset import Dataset
from cmo_bench.datasets.manifest import Manifest, build_file_splits, read_manifest, read_text, sort_class_names
from cmo_bench.errors import MissingDataError, UserError


def read_inaturalist(root: Path) -> Dataset:
    manifests = {"train": _read_split(root, "train"), "test": _read_split(root, "val")}
    class_ids = sort_class_names(manifests["train"].classes)
    class_names_by_id = {}
    # The names inside the annotation files are obfuscated, so use the IDs unless this file exists.
    if (root / "categories.json").is_file():
        with _open_json(root / "categories.json") as categories:
            class_names_by_id = {str(category["id"]): str(category["name"]) for category in categories}
    class_names = [class_names_by_id.get(class_id, class_id) for class_id in class_ids]
    return Dataset.from_splits(build_file_splits(root, manifests, class_ids), class_names)


def _read_split(root: Path, split: str) -> Manifest:
    annotation_file, list_file = root / f"{split}2018.json", root / f"iNaturalist18_{split}.txt"
    if annotation_file.is_file():
        with _open_json(annotation_file) as content:
            class_ids = {entry["image_id"]: str(entry["category_id"]) for entry in content["annotations"]}
            images = content["images"]
            manifest = Manifest([image["file_name"] for image in images], [class_ids[image["id"]] for image in images])
        if not images:
            raise UserError(f"{annotation_file} lists no images.")
    elif list_file.is_file():
        manifest = read_manifest(list_file)
    else:
        raise MissingDataError(
            f"{root} has neither {annotation_file.name} nor {list_file.name}. Get the annotations and train_val2018/ "
            "from https://github.com/visipedia/inat_comp/tree/master/2018, and set dataset.root to their directory."
        )
    return manifest.sort_by_path()  # so that both formats have the same fingerprint


@contextlib.contextmanager
def _open_json(path: Path) -> Iterator[Any]:
    text = read_text(path)
    try:
        yield json.loads(text)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or is not from iNaturalist 2018: {error!r}") from None
