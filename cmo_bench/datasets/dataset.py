"""The `Dataset` class and its labeled splits of pixel arrays or file paths."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cmo_bench.datasets.image_scan import ImageScan
from cmo_bench.errors import MissingDataError, UserError, format_truncated_list

RESTORE_HINT = "Restore the file and repeat the command to resume; replacing or removing it starts a new run."


@dataclass(frozen=True, eq=False)
class InMemorySplit:
    """A split of N images of equal size, stored as one array."""

    labels: NDArray[np.int64]  # [N], class indices
    pixels: NDArray[np.uint8]  # [N, 3, H, W]

    def select_subset(self, mask: NDArray[np.bool_]) -> "InMemorySplit":
        return InMemorySplit(self.labels[mask], self.pixels[mask])

    def get_image_names(self) -> list[str]:
        return [str(index) for index in range(len(self.labels))]

    def iter_fingerprint_bytes(self) -> Iterator[bytes | memoryview]:
        yield np.ascontiguousarray(self.pixels).data


@dataclass(frozen=True, eq=False)
class FileSplit:
    """A split of N image files. `paths` is an array because each forked worker would copy a list's objects."""

    labels: NDArray[np.int64]  # [N], class indices
    root: str
    paths: NDArray[np.bytes_]  # relative to `root`
    sizes: NDArray[np.int64]  # in bytes, or -1 for a missing file
    scan: ImageScan | None = None  # set only for a custom dataset

    def select_subset(self, mask: NDArray[np.bool_]) -> "FileSplit":
        scan = self.scan and self.scan.select_subset(mask)
        return FileSplit(self.labels[mask], self.root, self.paths[mask], self.sizes[mask], scan)

    def get_image_names(self) -> list[str]:
        return [os.fsdecode(path) for path in self.paths.tolist()]

    def get_full_paths(self) -> list[str]:
        return [os.path.join(self.root, name) for name in self.get_image_names()]  # noqa: PTH118, pathlib is several times slower

    def get_digests(self) -> list[str]:
        """Return the hexadecimal SHA-256 of each file. Requires `scan`."""
        assert self.scan
        return self.scan.digests.astype(str).tolist()

    def iter_fingerprint_bytes(self) -> Iterator[bytes | memoryview]:
        if self.scan:
            yield b"\0".join(self.paths.tolist())
            yield self.scan.digests.tobytes()
        else:  # a benchmark's file names are unique, and ImageNet's val/ must hash the same flat or nested
            yield b"\0".join(path.rpartition(b"/")[2] for path in self.paths.tolist())
            yield self.sizes.astype("<i8").tobytes()


Split = InMemorySplit | FileSplit


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """The splits of a classification dataset. Each label is an index into `class_names`."""

    class_names: list[str]
    train: Split
    test: Split  # empty with dataset.holdout=0
    validation: Split | None = None
    is_custom: bool = False  # not a benchmark, so class names are part of the data
    has_predefined_splits: bool = False  # the test split was given, not sampled
    trained_on_test: bool = False  # every test image is a training image of the evaluated run
    inherited_digests: frozenset[str] = frozenset()  # of the images that source runs were trained on
    group_keys: dict[str, str] = field(default_factory=dict)  # by digest; equal for near-duplicates and named groups
    notes: list[str] = field(default_factory=list)  # informational messages from the reader
    caveats: list[str] = field(default_factory=list)  # leakage warnings, stored and printed with the result

    @classmethod
    def from_splits(cls, splits: Mapping[str, Split], class_names: list[str], **fields: Any) -> "Dataset":
        """Return the dataset of `splits`, which has the keys train and test, and optionally validation."""
        train, test, validation = splits["train"], splits["test"], splits.get("validation")
        return cls(class_names=class_names, train=train, test=test, validation=validation, **fields)

    @functools.cached_property
    def class_counts(self) -> NDArray[np.int64]:
        return np.bincount(self.train.labels, minlength=len(self.class_names))

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, **self.evaluation_splits}

    @property
    def evaluation_splits(self) -> dict[str, Split]:
        splits = {"test": self.test, "validation": self.validation}
        return {name: split for name, split in splits.items() if split and len(split.labels)}

    def require_files(self, evaluation_only: bool = False) -> None:
        """Raise `UserError` if an image file is missing, empty or failed to decode during the scan."""
        splits = self.evaluation_splits if evaluation_only else self.splits
        file_splits = [split for split in splits.values() if isinstance(split, FileSplit)]
        if missing_paths := [
            Path(split.root, os.fsdecode(path)) for split in file_splits for path in split.paths[split.sizes <= 0]
        ]:
            file_count = sum(len(split.paths) for split in file_splits)
            raise MissingDataError(
                f"{len(missing_paths):,} of {file_count:,} image files are missing or empty: "
                f"{format_truncated_list(missing_paths)}.\nVerify dataset.root. The check command lists all."
            )
        if errors := [error for split in file_splits if split.scan for error in split.scan.errors if error]:
            remainder = f" and {len(errors) - 1:,} more" if len(errors) > 1 else ""
            raise UserError(f"Cannot read {errors[0]}{remainder}.\nReplace or remove it. The check command lists all.")

    def verify_unchanged(self) -> None:
        """Raise `UserError` if a file differs from the one that was fingerprinted."""
        for split in self.splits.values():
            if isinstance(split, FileSplit) and split.scan:
                changed_paths = split.scan.find_changed_files(split.get_full_paths())
                if changed_paths:
                    raise UserError(f"{format_truncated_list(changed_paths)} changed during the run.\n{RESTORE_HINT}")

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.class_names if self.is_custom else len(self.class_names)).encode())
        for name, split in self.splits.items():
            digest.update(name.encode() + split.labels.astype("<i8").tobytes())
            for chunk in split.iter_fingerprint_bytes():
                digest.update(chunk)
        return digest.hexdigest()[:16]
