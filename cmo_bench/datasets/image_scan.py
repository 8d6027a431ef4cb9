"""One pass that hashes and decodes a custom dataset's images, cached so that unchanged files are not read again."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cmo_bench import deep_images, image_files
from cmo_bench.datasets import near_duplicates
from cmo_bench.deep_images import DeepImage
from cmo_bench.errors import UserError
from cmo_bench.image_files import (
    UnreadableImageError,
    allow_large_images,
    open_image,
    read_image_bytes,
    wrap_image_errors,
)
from cmo_bench.storage import get_cache_directory, replace_atomically

FILES_PER_TASK = 64
MAX_THREADS = 8
# A file can be rewritten without a new timestamp until the file system's clock ticks, which takes 2 s on FAT.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
NO_STAT_KEY = 0


@dataclass(frozen=True, eq=False)
class ImageScan:
    """Per-file arrays of length N."""

    stat_keys: NDArray[np.int64]  # a hash of path, size and timestamps, or NO_STAT_KEY if they cannot be trusted
    digests: NDArray[np.bytes_]  # hexadecimal SHA-256; empty for a missing file
    max_values: NDArray[np.float64]  # the inferred full-scale value of a deep image, or 0
    signatures: NDArray[np.uint8]  # [N, SIGNATURE_BYTES]
    errors: NDArray[np.object_]  # why the file cannot be decoded, or None

    def select_subset(self, indices: Any) -> "ImageScan":
        return ImageScan(*(getattr(self, field.name)[indices] for field in dataclasses.fields(self)))

    def find_changed_files(self, paths: Sequence[str]) -> list[str]:
        changed_paths = []
        for path, stat_key, digest in zip(paths, self.stat_keys.tolist(), self.digests.tolist(), strict=True):
            if stat_key == NO_STAT_KEY or stat_key != _compute_stat_key(path):
                try:
                    read_image_bytes(path, digest)
                except (OSError, ValueError):
                    changed_paths.append(path)
        return changed_paths


class ScanCache:
    """The cached scan and near-duplicate groups of the dataset at `root`."""

    def __init__(self, root: Path) -> None:
        key = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:16]
        self.directory = get_cache_directory() / "images" / key

    def scan_images(self, paths: Sequence[str]) -> ImageScan:
        file_count = len(paths)
        scan = ImageScan(
            stat_keys=np.array([_compute_stat_key(path) for path in paths], np.int64),
            digests=np.zeros(file_count, "S64"),
            max_values=np.zeros(file_count),
            signatures=np.zeros((file_count, near_duplicates.SIGNATURE_BYTES), np.uint8),
            errors=np.full(file_count, None),
        )
        columns = {name: getattr(scan, name) for name in ("stat_keys", "digests", "max_values", "signatures")}
        is_scanned = np.zeros(file_count, bool)
        if cached_arrays := self._load_arrays("scan"):
            cached_rows = {
                key: row for row, key in enumerate(cached_arrays["stat_keys"].tolist()) if key != NO_STAT_KEY
            }
            rows = np.array([cached_rows.get(key, -1) for key in scan.stat_keys.tolist()], np.int64)
            is_scanned = rows >= 0
            for name, column in columns.items():
                column[is_scanned] = cached_arrays[name][rows[is_scanned]]
        if not is_scanned.all():
            try:
                _scan_pending_files(paths, scan, is_scanned)
            finally:  # keep the progress of an interrupted scan
                self._save_arrays("scan", {name: column[is_scanned] for name, column in columns.items()})
        return scan

    def group_near_duplicates(self, scan: ImageScan) -> NDArray[np.int64]:
        """Return each image's group index."""
        if (cached_arrays := self._load_arrays("groups")) and np.array_equal(cached_arrays["digests"], scan.digests):
            return cached_arrays["groups"]
        groups = near_duplicates.group_near_duplicates(scan.signatures)
        self._save_arrays("groups", {"digests": scan.digests, "groups": groups})
        return groups

    def _load_arrays(self, name: str) -> dict[str, NDArray[Any]]:
        with (
            contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile),
            np.load(self.directory / f"{name}.npz") as archive,
        ):
            if archive["code_digest"] == _hash_scanning_code():
                return dict(archive)
        return {}

    def _save_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        # A read-only or full cache directory only disables caching.
        with contextlib.suppress(UserError), replace_atomically(self.directory / f"{name}.npz") as temporary_path:
            np.savez(temporary_path, code_digest=_hash_scanning_code(), **arrays)


@functools.cache
def _hash_scanning_code() -> str:
    files = (__file__, deep_images.__file__, image_files.__file__, near_duplicates.__file__)
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()


def _compute_stat_key(path: str) -> int:
    """The change time is included because `cp -p`, `mv` and archives preserve the modification time."""
    try:
        stat = os.stat(path)  # noqa: PTH116, pathlib is several times slower
    except (OSError, ValueError):
        return NO_STAT_KEY
    if time.time_ns() - stat.st_ctime_ns < TIMESTAMP_RESOLUTION_NS:
        return NO_STAT_KEY
    identity = ascii((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))
    return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest(), signed=True)


def _scan_pending_files(paths: Sequence[str], scan: ImageScan, is_scanned: NDArray[np.bool_]) -> None:
    """Fill the rows of `scan` that are not `is_scanned`, and mark those that decode."""

    def scan_rows(rows: list[int]) -> int:
        for row in rows:
            try:
                with wrap_image_errors(paths[row]):
                    _scan_file(paths[row], scan, row)
                is_scanned[row] = True
            except UnreadableImageError as error:
                scan.errors[row] = str(error)
        return len(rows)

    pending_rows = np.flatnonzero(~is_scanned).tolist()
    tasks = [pending_rows[start : start + FILES_PER_TASK] for start in range(0, len(pending_rows), FILES_PER_TASK)]
    with (
        allow_large_images(),  # entered before the threads start, so that they cannot restore the limit out of order
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool,
        tqdm(
            desc="reading images", total=len(pending_rows), unit="image", leave=False, delay=2, disable=None
        ) as progress_bar,
    ):
        for file_count in pool.map(scan_rows, tasks):
            progress_bar.update(file_count)


def _scan_file(path: str, scan: ImageScan, row: int) -> None:
    content = read_image_bytes(path)
    scan.digests[row] = hashlib.sha256(content).hexdigest()
    image = open_image(content)
    if isinstance(image, DeepImage):
        scan.max_values[row] = image.infer_max_value()
        image = image.to_uint8(scan.max_values[row])
    image.draft(None, (near_duplicates.DECODE_SIZE, near_duplicates.DECODE_SIZE))
    signature = near_duplicates.compute_signature(image_files.to_rgb(image, apply_exif_and_alpha=True))
    scan.signatures[row] = np.frombuffer(signature, np.uint8)
