"""Scoped handlers for the `cmo_bench` logger: one for standard error, and one for a run's train.log."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from cmo_bench.ranks import is_main_rank

# Each interleaved job runs in a greenlet, which has separate context variables.
log_line_prefix = ContextVar("log_line_prefix", default="")
_active_log_file: ContextVar[Path | None] = ContextVar("active_log_file", default=None)

_package_logger = logging.getLogger("cmo_bench")


class _TqdmLoggingHandler(logging.Handler):
    """Writes to standard error without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(log_line_prefix.get() + self.format(record), file=sys.stderr)


class _SilentFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a write error. The next checkpoint reports a full disk, without a traceback."""


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    """Send the package's log to standard error, and restore the logger afterwards. A nested call has no effect."""
    if any(isinstance(handler, _TqdmLoggingHandler) for handler in _package_logger.handlers):
        yield
        return
    handler = _TqdmLoggingHandler(logging.INFO if is_main_rank() else logging.ERROR)
    previous_level, previous_propagate = _package_logger.level, _package_logger.propagate
    _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.DEBUG)  # for train.log
    _package_logger.propagate = False  # the calling program's root handlers would print each line again
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(previous_level)
        _package_logger.propagate = previous_propagate


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the records of the current thread or greenlet to `path`. Use it inside `log_to_console`."""
    handler = _SilentFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.addFilter(lambda _: _active_log_file.get() == path)
    token = _active_log_file.set(path)
    _package_logger.addHandler(handler)
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _active_log_file.reset(token)
        with contextlib.suppress(OSError):
            handler.close()
