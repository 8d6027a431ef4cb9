"""Atomic downloads: the destination path exists only after the checksum is verified."""

import http.client
import logging
import urllib.request
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from cmo_bench.errors import MissingDataError, format_error_summary
from cmo_bench.storage import lock_download, replace_atomically

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30


def download_if_missing(url: str, destination: Path, has_valid_checksum: Callable[[Path], bool]) -> None:
    """Download `url` unless `destination` exists. Ranks and jobs that start together download it once."""
    with lock_download(destination):
        if destination.exists():
            return
        log.info(f"Downloading {url}")
        with replace_atomically(destination) as temporary_path:
            try:
                _download_file(url, temporary_path, destination.name)
                error_message = None if has_valid_checksum(temporary_path) else "its checksum is wrong"
            except (OSError, http.client.HTTPException) as error:
                error_message = format_error_summary(error)
            if error_message:
                raise MissingDataError(
                    f"The download failed: {error_message}.\nTry again, or get {url} and put it at {destination}."
                )


def _download_file(url: str, path: Path, name: str) -> None:
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        tqdm(desc=name, total=response.length, unit="B", unit_scale=True, disable=None) as progress_bar,
    ):
        while chunk := response.read(1 << 18):
            progress_bar.update(file.write(chunk))
