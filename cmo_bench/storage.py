"""Atomic file writes, file locks and CSV output."""

import contextlib
import csv
import errno
import io
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from cmo_bench.errors import RunBusyError, SoftLockError, UserError

LOCK_POLL_SECONDS = 0.2
FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

# The run directories that this process has locked, each with its lock file's status at that time.
_locked_directories: dict[Path, os.stat_result] = {}


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a unique temporary path that replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.stem[:40]}.{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        _verify_lock(path)
        if path.absolute().parent not in _locked_directories:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        _verify_lock(path)
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Nothing was overwritten.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_file(path: Path, content: bytes | memoryview | str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


@contextlib.contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive write lock on a run, and remove the temporary files of killed processes."""
    directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(directory / ".lock"):
        for temporary_path in directory.glob(".*.partial.*"):
            if temporary_path.suffix not in (".json", ".yaml"):  # a sweep writes these without the lock
                temporary_path.unlink(missing_ok=True)
        (directory / ".lock").touch()
        absolute_directory = directory.absolute()
        _locked_directories[absolute_directory] = (directory / ".lock").stat()
        try:
            yield
        finally:
            del _locked_directories[absolute_directory]


@contextlib.contextmanager
def lock_download(path: Path) -> Iterator[None]:
    """Wait for the lock on `path`. It only saves duplicate work, so a lock that may be stale is ignored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(SoftLockError):
            while True:
                try:
                    stack.enter_context(_acquire_lock(path.with_name(f".{path.name}.lock")))
                    break
                except RunBusyError:
                    time.sleep(LOCK_POLL_SECONDS)
        yield


@contextlib.contextmanager
def _acquire_lock(path: Path) -> Iterator[None]:
    """Lock without blocking. Where flock is unsupported, as on some NFS and Lustre mounts, use a soft lock."""
    import filelock

    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
            lock = filelock.SoftFileLock(f"{path}.soft")
            lock.acquire(blocking=False)
    except filelock.Timeout:
        if isinstance(lock, filelock.SoftFileLock):
            raise SoftLockError(
                f"The lock file {lock.lock_file} exists, and its file system does not support flock.\n"
                "If no other process is training this run, delete that file and repeat the command."
            ) from None
        raise RunBusyError(f"{path.parent} is already being trained by another process.") from None
    try:
        yield
    finally:
        lock.release()


def _verify_lock(path: Path) -> None:
    """Refuse to write `path` if its run directory was moved or deleted, since that would recreate part of a run."""
    for directory in _locked_directories.keys() & set(path.absolute().parents):
        lock_path = directory / ".lock"
        if not (lock_path.exists() and os.path.samestat(lock_path.stat(), _locked_directories[directory])):
            raise UserError(
                f"{directory} was moved or deleted during the run. "
                "If it was moved, repeat the command with out= set to the new location to resume."
            ) from None


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cmo_bench"


def write_csv(file: IO[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, escaping with an apostrophe each string that a spreadsheet would evaluate as a formula."""
    formula_prefixes = ("=", "+", "-", "@", "\t", "\r")
    csv.writer(file, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(formula_prefixes) else cell for cell in row]
        for row in rows
    )


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    write_csv(text, rows)
    return text.getvalue()
